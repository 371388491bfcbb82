#!/usr/bin/env python3
"""Stands in for ssh under Intel MPI's launcher, so that each loopback address is a host."""

import os
import sys
from itertools import dropwhile

if __name__ == "__main__":
    _host, *command = dropwhile(lambda word: word.startswith("-"), sys.argv[1:])
    os.execvp("sh", ["sh", "-c", " ".join(command)])
