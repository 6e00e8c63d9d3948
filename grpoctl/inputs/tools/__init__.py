"""Tools that a user already has, as environments: functions, MCP servers, and classes written for TRL."""
