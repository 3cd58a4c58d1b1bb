"""One file an algorithm, all behind the protocol in `protocol.py`."""
