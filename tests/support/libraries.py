"""Puts the libraries of .ci/libraries.txt on the path of the process that imports this."""

import os
import sys

sys.path.append(os.path.join(sys.prefix, "libraries"))
os.environ["MLFLOW_DISABLE_TELEMETRY"] = os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
