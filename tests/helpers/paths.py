"""The folders of the checkout that tests read."""

from pathlib import Path

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
NATIVE = TESTS / "native"
RELEASED = TESTS / "released"
