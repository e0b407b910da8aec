"""Time end-to-end scripts against a peer, each in a new process with no compilation cache."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import print_header, print_row

CASES = [
    ("one_fit", "pav_gnb", "bagging"),
    ("twelve_tables", "pav_gnb", "bagging"),
    ("grid_search", "BaggedNBClassifier", "bagging"),
    ("cross_val_score", "BaggedNBClassifier", "bagging"),
    ("rfe", "BaggedNBClassifier", "forest"),
    ("load_and_score", "blend", "forest"),
    ("six_tables", "blend", "CatBoost"),
    ("six_tables", "additive", "LightGBM"),
    ("one_fit", "additive", "EBM"),
    ("six_tables", "random_forest", "forest"),
]


def time_script(script: str, model: str, seed: int, model_directory: str) -> tuple[float, str]:
    """Return the wall-clock seconds of the process and its compilation count."""
    command = sys.executable, Path(__file__).with_name("user_scripts.py"), script, model, str(seed)
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    start = time.perf_counter()
    output = subprocess.check_output([*command, model_directory], env=environment, text=True)
    return time.perf_counter() - start, output.split()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the scripts or models to run (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the simulated tables")
    arguments = parser.parse_args()
    print_header("Script", "Model", "Time", "Programs", "Peer", "Its time", "Times as long")
    for script, model, peer in CASES:
        if arguments.only and not {script, model} & set(arguments.only):
            continue
        with tempfile.TemporaryDirectory() as model_directory:
            if script == "load_and_score":
                for name in (model, peer):
                    time_script("save", name, arguments.seed, model_directory)
            seconds, compilation_count = time_script(script, model, arguments.seed, model_directory)
            peer_seconds, _ = time_script(script, peer, arguments.seed, model_directory)
        peer_columns = peer, f"{peer_seconds:.1f} s", f"{seconds / peer_seconds:.2f}"
        print_row([script, model, f"{seconds:.1f} s", compilation_count, *peer_columns])


if __name__ == "__main__":
    main()
