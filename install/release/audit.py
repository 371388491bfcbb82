#!/usr/bin/env python3
"""Audits one of oxccl's stripped libraries. xtask/src/audit does the work."""

import os
import sys
from pathlib import Path

XTASK = Path(__file__).resolve().parents[2] / "xtask/run"
os.execv(XTASK, [str(XTASK), "audit", *sys.argv[1:]])
