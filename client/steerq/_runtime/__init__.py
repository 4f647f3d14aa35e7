"""The runtime's side of the SDK.

`hold` is what this process knows of one run, and `protocol` turns frames into changes to it;
neither does I/O. `link` keeps the Connect stream open. `run` is what a handler calls, `scope`
begins and finishes a run around it, and `worker` feeds it turns.
"""
