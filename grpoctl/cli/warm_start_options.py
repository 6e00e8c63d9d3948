"""The options of `sft` and `dpo`, for which --data holds examples and not tasks."""

from .options import ENVIRONMENT, PLAYING, PROMPTING, TRAINING, Shared

WARM_START = {
    "--data": Shared("warm_start.data", str, "FILE", "Examples in one of TRL's formats, or a Hub data set of them."),
    **PROMPTING,
    **TRAINING,
    "--num-train-epochs": Shared(
        "train.num_train_epochs", float, "N", "Passes over the examples, in place of --steps."
    ),
    "--batch-size": Shared("warm_start.batch_size", int, "N", "Examples in each step."),
}
DPO = {"--beta": Shared("warm_start.dpo_beta", float, "BETA", "Higher keeps the policy nearer to its start.")}
EVALUATION = {
    **{flag: option for flag, option in ENVIRONMENT.items() if flag != "--data"},
    **{flag: PLAYING[flag] for flag in ("--max-turns", "--max-new-tokens", "--max-concurrency")},
}
