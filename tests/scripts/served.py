"""A model that does as each request says."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

import outlast


class Puppet:
    def __init__(self):
        if attempts := os.environ.get("ATTEMPTS"):
            with open(attempts, "a") as file:
                file.write("x")
            raise KeyError(f"no weights at {os.environ['SECRET']}")
        self.is_sick = False
        self.child = subprocess.Popen(["sleep", "600"])
        print("loaded")

    def __call__(self, requests):
        time.sleep(max(request.get("sleep", 0) if isinstance(request, dict) else 0 for request in requests))
        return [self._obey(request, len(requests)) for request in requests]

    def _obey(self, request, batch):
        if isinstance(request, bytes):
            return request[::-1]
        match request.get("do"):
            case "refuse":
                raise outlast.BadRequest("not that")
            case "raise":
                raise ValueError("a secret")
            case "crash":
                ctypes.string_at(0)
            case "fall ill":
                self.is_sick = True
        facts = {"pid": os.getpid(), "child": self.child.pid, "batch": batch, "folder": Path.cwd().name}
        return facts | {"echo": request.get("echo"), "env": os.environ.get(request.get("env", ""))}

    def check_health(self):
        assert not self.is_sick, "it feels ill"
