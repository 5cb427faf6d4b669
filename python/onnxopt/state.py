"""What a model carries from run to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnxopt._native import HeldState, Runner
from onnxopt._running import run_anywhere


class State:
    """The values that a session's `state` names, such as the cache of one conversation.

        session = onnxopt.Session("decoder.onnx", state={"past_key_values.*": "present.*"})
        state = session.create_state()
        (logits,) = state.run(None, {"input_ids": tokens, "attention_mask": mask})

    They stay on the device, and a call that fails leaves them as they were. Calls on one state take
    turns, and those on different states run at once.
    """

    def __init__(self, runner: Runner, held: HeldState) -> None:
        self._runner = runner
        self._held = held

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """As Session.run, less the state's own inputs and outputs."""
        runner = self._runner
        return run_anywhere(runner, lambda _: runner, output_names, input_feed, self._held)

    @property
    def length(self) -> int:
        """The tokens in the longest cache that grows."""
        return int(self._held.length())

    def reset(self) -> None:
        """Makes it as new: caches are empty, and other values are zeros."""
        self._held.reset()

    def truncate(self, length: int) -> None:
        """Forgets all tokens but the first `length`. Refused if each run replaces some value."""
        self._held.truncate(length)

    def copy(self) -> State:
        """A state of its own with the same values, from which a conversation can branch."""
        return State(self._runner, self._held.copy())

    def keys(self) -> list[str]:
        """The names of the inputs that it holds."""
        return list(self._runner.state_inputs())

    def __getitem__(self, name: str) -> Any:
        """A copy of one value, as a NumPy array."""
        return self._held.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._runner.set_state(self._held, name, value)

    def __copy__(self) -> State:
        return self.copy()

    def __deepcopy__(self, _memo: object) -> State:
        return self.copy()

    def __repr__(self) -> str:
        return f"<State of {self.length} tokens on {self._runner.device_name()}>"
