"""Environments for the tiny model, most of which simulate a fault."""

import os
import subprocess
import time
from pathlib import Path


def send_actions(env, actions):
    """Call `Environment.step` with each text in `actions` as a reply of one token."""
    return env.step({i: (text, [0], None) for i, text in actions.items()})


class Chatty:
    """Reward each turn that contains an `a`, and end the episode on a `b`. The observations vary in length."""

    def reset(self, seed):
        return "a b c " + "defg"[seed % 4], {}

    def step(self, action):
        return "k l" + " l" * (len(action) % 3), float("a" in action.split()), "b" in action.split(), False, {}


class OneTurn:
    def reset(self, seed):
        return "a b c d", {}

    def step(self, action):
        return "", float("a" in action), True, False, {}


class Faulty(Chatty):
    """The action's first word chooses the fault."""

    def step(self, action):
        word = action[:1]
        if word == "c":
            raise KeyError("oops")
        if word == "d":
            9**9**9**9
        if word == "e":
            os._exit(3)
        if word == "f":
            return "k", 1.0, True, {}
        if word == "g":
            return "k", float("inf"), False, False, {}
        return "k", float("a" in action.split()), True, False, {}


class OddSeedsFail(Chatty):
    def reset(self, seed):
        return ["a", None, "a", "a " * 1000][seed % 4], {}


class Wordy(Chatty):
    def step(self, action):
        return "k " * 10_000, 0.5, False, False, {}


class LongReplies(Chatty):
    def step(self, action):
        return "k " * 128, float("a" in action.split()), False, False, {}


class Spawning(Chatty):
    """Start a long-running process, and write its pid to the directory that the action names."""

    def step(self, action):
        self.directory = Path(action)
        (self.directory / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600 * (self.directory / "hang").exists())
        return "k", 0.0, False, False, {}

    def close(self):
        (self.directory / "closed").touch()


class NeedsArguments(Chatty):
    def __init__(self, key):
        self.key = key


class Busy(Chatty):
    """Use 0.05 seconds of CPU time, in its own process or in a child."""

    def step(self, action):
        if action == "here" or os.fork() == 0:
            deadline = time.process_time() + 0.05
            while time.process_time() < deadline:
                pass
            if action != "here":
                os._exit(0)
        else:
            os.wait()
        return "k", 1.0, True, False, {}


class Meeting(Chatty):
    """A file-based barrier: wait until `quorum` episodes have entered, and return how many have not yet exited."""

    def step(self, action):
        directory, quorum = Path(action.split("\n")[0]), int(action.split("\n")[1])
        (directory / f"{os.getpid()}.in").touch()
        while len(list(directory.glob("*.in"))) < quorum:
            time.sleep(0.05)
        time.sleep(0.2)
        active_count = len(list(directory.glob("*.in"))) - len(list(directory.glob("*.out")))
        (directory / f"{os.getpid()}.out").touch()
        return "k", float(active_count), True, False, {}


class Costly(Chatty):
    """Each turn has reward -1, and an `a` ends the episode. An action that starts with `c` raises."""

    def step(self, action):
        assert action[:1] != "c"
        return "k", -1.0, "a" in action.split(), False, {}


class RaisesWhenWrong:
    """One task in five is solved, and the others raise KeyError."""

    def reset(self, seed):
        self.rewards = {0: 1.0}
        self.answer = seed % 5
        return "a b", {}

    def step(self, action):
        return "", self.rewards[self.answer], True, False, {"won": True}


class Informative(Chatty):
    """Set info["void"] on a `c`, info["won"] only on a `b`, and info["state"] to the turn count."""

    def reset(self, seed):
        self.turn_count = 0
        return "a b", {"state": 0}

    def step(self, action):
        self.turn_count += 1
        observation, reward, won, *_ = super().step(action)
        info = {"state": self.turn_count, "count": self.turn_count, "void": "c" in action.split(), "note": "text"}
        return observation, reward, won, False, info | ({"won": True} if won else {})


class ShowsRow:
    """Show the row's prompt, and give a reward of 0.25 for each of two turns."""

    def reset(self, seed, row):
        self.turn_count = 0
        return "k " + row["prompt"], {}

    def step(self, action):
        self.turn_count += 1
        return "l", 0.25, self.turn_count == 2, False, {}
