"""The entry point that `kneemetry train` executes, with a `TrainingConfig` in JSON as the only argument."""

import os
import signal
import sys


def main(config_json: str) -> str | int:
    """Train as `config_json` specifies. Return 0, or an error message for `sys.exit`."""
    from kneemetry.config.training import TrainingConfig
    from kneemetry.errors import KneemetryError
    from kneemetry_training.finetune.pipeline import train_bundle

    config = TrainingConfig.model_validate_json(config_json)
    if config.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        train_bundle(config)
    except (KneemetryError, OSError, FloatingPointError) as error:
        return str(error)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1]))
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume from the last checkpoint.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
