"""A guessing game, served by the real `openenv` package on the listening socket whose descriptor is given.

/many takes 64 connections and /one a single one. A child process serves, and is replaced when it dies.
"""

import os
import random
import socket
import sys
import time
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import Field


class Guess(Action):
    guess: str = Field(description="A digit.", max_length=40)


class Hint(Observation):
    hint: str = Field(description="Where the digit lies.")


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, fault=None, deaths=None):
        self.digit, self.turns, self.fault, self.deaths = seed % 10, 0, fault, deaths
        return Hint(hint=f"{random.random()}" if fault == "unseeded" else "0 to 9", metadata={"digit": self.digit})

    def step(self, action):
        self.turns += 1
        if self.turns == 2 and self.deaths and (lives := list(Path(self.deaths).iterdir())):
            lives[0].unlink()
            os._exit(1)
        if self.fault == "raise":
            raise RuntimeError("the game broke")
        if self.fault == "hang":
            time.sleep(1)
        if action.guess == str(self.digit):
            return Hint(hint="right", reward=1.0, done=True)
        # A little for letters, so that a random model has something to learn.
        return Hint(hint=f"try {self.digit}", reward=sum(map(str.isalpha, action.guess)) / 100)

    @property
    def state(self):
        return State()


app = FastAPI()
app.mount("/many", create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=64))
app.mount("/one", create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=1))
listener = socket.socket(fileno=int(sys.argv[1]))
while os.fork():
    os.wait()
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
