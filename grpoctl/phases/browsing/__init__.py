"""What the page shows, as JSON. `ui` gives these answers when asked, and `report` writes them into its file."""
