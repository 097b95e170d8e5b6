"""Works out which commands a shell script would run, without running it or opening other files.

`syntax` parses the script, `statements` follows its control flow, and `commands` follows each
simple command. A value that only running the script would give becomes a mark: see `unknowns`.
"""
