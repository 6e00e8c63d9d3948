"""Every setting, by section. A setting that TRL also has keeps TRL's name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1, le=10**9)]
Width = Annotated[int, Field(ge=1, le=2**16)]  # Of what is held in memory at once.
Natural = Annotated[int, Field(ge=0)]
Repeats = Annotated[int, Field(ge=0, le=1000)]
Text = Annotated[str, Field(min_length=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


def about(default: Any, description: str) -> Any:
    return Field(default=default, description=description)


class RunSettings(Section):
    seed: Natural = about(0, "Seeds the task order, the new LoRA and every episode's random stream.")
    report_to: list[Literal["wandb", "tensorboard"]] = about([], "Where metrics go besides the registry.")


class EnvSettings(Section):
    name: str = about("extract", "A built-in or installed environment, or FILE.py:CLASS.")
    args: dict[str, Any] = about({}, "Keyword arguments of the environment's class.")
    agent: Text | None = about(None, "In its place, FILE.py:FUNCTION, called with `(task, llm)` for each episode.")
    agent_command: Text | None = about(None, "In its place, a shell command that is run for each episode.")
    agent_folder: str | None = about(None, "Where that command runs. Unset: where it was given.")
    tools: list[Text] = about([], "Functions that the policy may call, each FILE.py:FUNCTION or MODULE:FUNCTION.")
    mcp: list[Text] = about([], "MCP servers whose tools it may call, each a shell command or a URL.")
    mcp_shared: bool | None = about(
        None, "All episodes use one session of each server. Unset: where all its tools are marked read-only."
    )

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.mcp)


class DataSettings(Section):
    path: str | None = about(None, "A file of tasks, or a Hub data set.")
    eval_path: str | None = about(None, "A file that is the `val` split.")
    prompt: Text | None = about(None, "The prompt's column, or text with `{column}` places. Unset: by the layout.")
    answer: str | None = about(None, "The column that rewards get as `answer`. Unset: by the layout. Empty: no other.")
    images: str | None = about(None, "The column of a row's images. Unset: `images` or `image`. Empty: none.")
    fetch_images: bool = about(False, "Download the images that a file's rows name by URL.")
    continue_final_message: bool = about(False, "An assistant message that ends a prompt is the start of the reply.")
    holdout: Annotated[float, Field(ge=0, lt=0.5)] = about(
        0.1, "The share of a file that training holds out for `val`, and again for `test`. 0 evaluates nothing."
    )
    use_splits: bool = about(False, "Split the file as training does, instead of using it whole. Training sets this.")


class RewardSettings(Section):
    functions: list[str] = about([], "NAME, FILE.py:NAME, MODULE:NAME or model:ID, each with an optional @WEIGHT.")
    args: dict[str, dict[str, Any]] = about({}, "Keyword arguments for each function, by its name.")
    timeout: Positive = about(60.0, "Seconds that one call of a reward function may take.")
    workers: Annotated[int, Field(ge=1, le=1024)] | None = about(
        None, "Calls of reward functions at once. Unset: 64 of an `async def`, and one of a plain function."
    )
    success: Text | None = about(None, "What counts as success, as NAME>=X. NAME is a function, a part or `reward`.")
    shuffle: bool = about(False, "A control: deal each training group's rewards out at random before the update.")


class JudgeSettings(Section):
    model: str | None = about(None, "The model, at an OpenAI-compatible endpoint, that scores episodes.")
    mode: Literal["group", "episode"] = about("group", "One request for a whole group, or one for each episode.")
    combine: Literal["replace", "add"] = about("replace", "What the weighted score does to the reward so far.")
    weight: Positive = about(1.0, "Multiplies the score, which is from 0 to 1.")
    rubric: str | None = about(None, "What to judge by, as text or a file. Unset: how well the task was done.")
    columns: list[str] = about([], "Columns of the task that the judge sees too, such as a reference answer.")
    base_url: str | None = about(None, "The judge's endpoint. Unset: `api.base_url`.")
    key_variable: str | None = about(None, "The variable that holds its key. Unset: that of `api`, at its endpoint.")
    extra_body: dict[str, Any] = about({}, "Further fields of each request, such as `temperature`.")


class ApiSettings(Section):
    """The OpenAI-compatible endpoint of a policy or a teacher. A judge shares its limits."""

    base_url: str | None = about(None, "Such as http://127.0.0.1:8000/v1. Unset: $OPENAI_BASE_URL, else OpenAI's.")
    key_variable: str = about("OPENAI_API_KEY", "The name of the environment variable that holds the key.")
    max_concurrency: Width = about(8, "Requests in flight at once.")
    retries: Repeats = about(4, "Further tries of a request after a 429, a 5xx or a time-out.")
    timeout: Positive = about(120.0, "Seconds that one try may take.")
    extra_body: dict[str, Any] = about({}, "Further fields of each request. A field set to null is not sent.")


class SandboxSettings(Section):
    kind: Literal["auto", "bubblewrap", "docker", "podman", "kubernetes", "none"] = about(
        "auto", "`auto` is a container for a task with an image, else bubblewrap."
    )
    memory_mb: Annotated[int, Field(ge=64)] = about(4096, "Memory for all of a sandbox's processes.")
    disk_mb: Count = about(512, "What a sandbox may write, in all folders together.")
    processes: Annotated[int, Field(ge=8)] = about(256, "Processes and threads in a sandbox.")
    output_kb: Count = about(1024, "Output kept from a command: its start and its end.")
    start_timeout: Positive = about(600.0, "Seconds that a sandbox may take to start, pulling its image included.")
    image: str | None = about(None, "The image for tasks without one. Unset: python:X.Y-slim, for the host's X.Y.")
    runtime: str | None = about(None, "A container's OCI runtime, such as `runsc`, or a pod's runtime class.")
    arguments: list[str] = about([], "Further arguments of `docker run` or `podman run`.")
    namespace: str | None = about(None, "The namespace for pods. Unset: that of the current Kubernetes context.")
    node_selector: dict[str, str] = about({}, "Labels of the nodes that may run pods.")
    requests: dict[str, str] = about({"cpu": "500m", "memory": "1Gi"}, "A pod's resource requests.")
    limits: dict[str, str] = about({}, "A pod's resource limits. Memory and storage default to over twice ours.")
    deadline: Count = about(7200, "Seconds after which the cluster ends a pod, whatever became of the run.")


class ModelSettings(Section):
    name: str | None = about(None, "A Hub id or a folder.")
    revision: str | None = about(None, "The Hub commit. A run stores the one it used.")
    adapter: str | None = about(None, "The REF of the adapter to start from.")
    chat_template: str | None = about(None, "A Jinja file that replaces the tokenizer's chat template.")
    processor_kwargs: dict[str, Any] = about(
        {}, "Options of the model's image processor, such as `do_image_splitting`."
    )
    trust_remote_code: bool = about(False, "Run code that comes with the model.")
    device: Literal["auto", "cpu", "cuda", "mps"] = about("auto", "`auto` is CUDA, else Apple's GPU, else the CPU.")
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = about(
        "auto", "`auto` is bf16 with CUDA (fp16 on a T4), else fp32."
    )
    loader: Literal["transformers", "unsloth"] = about("transformers", "`unsloth` needs a GPU and its extra.")
    load_in_4bit: bool = about(False, "Quantise the base to NF4 (QLoRA). Needs the `quant` extra.")
    share_prefixes: bool = about(True, "Off, sampling and training take the plain path, with no fast one.")


class LoraSettings(Section):
    enabled: bool = about(True, "Off, all weights train.")
    r: Width = about(16, "Rank.")
    alpha: Positive = about(32, "The update is scaled by alpha / r.")
    dropout: Share = about(0.0, "Above 0, the gradient depends on how episodes are packed.")
    targets: list[str] = about(["all-linear"], "Names of the layers to adapt.")
    use_rslora: bool = about(False, "Scale by alpha / sqrt(r).")
    router: bool = about(False, "Also adapt a mixture of experts' router.")
    vision: bool = about(False, "Also adapt the vision tower and its projector, which then run in every pass.")
    stack: bool = about(False, "Freeze the starting adapter and train a new LoRA on top, instead of continuing it.")


class RolloutSettings(Section):
    policy: str | None = about(None, "In the model's place: expert, noop, FILE.py:FUNCTION or openai:MODEL.")
    split: Literal["train", "val", "test"] | None = about(None, "By default `eval` plays `test`, `collect` `train`.")
    seeds: str | None = about(None, "Picks tasks: START:STOP[:STEP] or a comma list.")
    task_ids: list[str] = about([], "Picks tasks by id.")
    max_tasks: Count | None = about(None, "How many tasks `collect` plays when none are picked. Unset: all.")
    num_generations: Width = about(8, "Episodes for each task in `collect` and `train`.")
    system: Text | None = about(None, "A system message for every prompt. It goes before a prompt's own.")
    chat_template_kwargs: dict[str, Any] = about({}, "Variables of the chat template. A row's own stand above them.")
    prefill: Text | None = about(None, "The start of each reply, which carries no loss.")
    stop: list[Text] = about([], "Strings that end a reply.")
    max_turns: Count = about(8, "Replies in an episode.")
    max_new_tokens: Count = about(256, "Tokens in a reply.")
    max_context: Count | None = about(None, "Tokens in a context. Unset: the model's limit.")
    temperature: NonNegative = about(1.0, "0 is greedy.")
    top_p: Annotated[float, Field(gt=0, le=1)] = about(1.0, "Nucleus sampling.")
    top_k: Natural = about(0, "0 is off.")
    min_p: Annotated[float, Field(ge=0, le=1)] = about(0.0, "No token below this share of the top one's probability.")
    ignore_eos: bool = about(False, "Always sample `max_new_tokens`, for benchmarks.")
    max_concurrency: Width = about(64, "Episodes in play at once.")
    retries: Repeats = about(2, "Further tries after an environment or a reward function fails.")
    turn_timeout: Positive = about(900.0, "Seconds that the environment may take over one call, before it has failed.")
    episode_timeout: Positive | None = about(
        None, "Seconds after which an episode gets no further turn. Waiting for the policy's replies does not count."
    )


class SamplerSettings(Section):
    kind: Literal["auto", "local", "vllm", "sglang"] = about(
        "auto", "`auto` is vLLM where `servers` are given, or it is installed on a GPU and the base is not in 4 bits."
    )
    compile: bool | None = about(None, "Compile the local sampler's decoding step, in minutes. Unset: on CUDA.")
    servers: list[str] = about([], "URLs of running servers. With none, grpoctl starts vLLM itself.")
    command: str | None = about(None, "The `vllm` program to start. Unset: the one beside Python, or on the PATH.")
    devices: list[Natural] = about([], "GPUs for the server alone. With none it shares, and sleeps during updates.")
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = about(
        None, "The server's share of each GPU's memory. Unset: 0.9, less what the learner holds between updates."
    )
    tensor_parallel_size: Width = about(1, "GPUs over which the server splits the model.")
    arguments: list[str] = about([], "Further arguments of `vllm serve`.")
    timeout: Positive = about(1800.0, "Seconds that a server may take to start, or over one request.")
    max_gap: Positive | None = about(
        None, "How far a server's log-probs may lie from the learner's, on average. Unset: 0.1; 0.5 in 4 bits."
    )


class RaySettings(Section):
    address: str | None = about(None, "A Ray cluster, on whose workers environments and sandboxes run.")
    cpus: NonNegative = about(1.0, "CPUs that an episode reserves.")
    resources: dict[str, float] = about({}, "Custom resources that an episode reserves, to pick its nodes.")


class GrpoSettings(Section):
    advantage: Literal["group_mean", "leave_one_out"] = about("group_mean", "The baseline taken from each reward.")
    scale_rewards: Literal["group", "batch", "none"] = about("group", "Whose deviation divides the advantages.")
    loss_type: Literal["grpo", "dapo", "dr_grpo", "cispo"] = about("dapo", "The objective and its divisor.")
    epsilon: Positive = about(0.2, "The ratio's lower clip is 1 - epsilon.")
    epsilon_high: Positive | None = about(None, "The upper clip is 1 + this (for `cispo`, this). Unset: epsilon; 5.")
    delta: Annotated[float, Field(gt=1)] | None = about(None, "Caps the ratio where the advantage is negative.")
    importance_sampling_level: Literal["token", "sequence"] = about(
        "token", "`sequence` is GSPO: every token has its episode's mean log-ratio."
    )
    importance_sampling_cap: Positive | None = about(
        None, "Weight each token by learner over sampler probability, truncated here. Unset: 2 with a lag, else none."
    )
    num_iterations: Width = about(1, "Passes over each step's episodes.")
    mini_batches: Width = about(1, "Updates in each pass, each on a share of the groups, with its loss times this.")
    beta: NonNegative | None = about(None, "Weight of the KL penalty. Unset: 0.04 from an adapter, unless distilling.")
    use_bias_correction_kl: bool = about(True, "Weight the KL estimate by the ratio, so that its gradient is unbiased.")
    beta_final: NonNegative | None = about(None, "Beta moves linearly to this by the last step.")
    mask_truncated_completions: bool = about(
        False, "No loss from episodes that ran out of tokens, turns or time. They still count in the baseline."
    )
    balance_sources: bool = about(
        True, "In a mixture, a source's share of the loss is that of the groups, and `batch` scales each one apart."
    )
    refill_rounds: Repeats = about(0, "How often a step may draw new tasks in place of groups that tied.")
    patience: Count = about(20, "Fail after this many steps in a row without signal. 5 that all succeed end as solved.")


class CurriculumSettings(Section):
    kind: Literal["none", "mixture", "unlock", "adaptive", "history"] = about(
        "none", "How the draw of tasks is steered: by their difficulty or, with `history`, by their stored results."
    )
    sigma: Positive = about(0.5, "`mixture`: the Gaussian's width, in levels.")
    easiest_share: Share = about(0.1, "`mixture`: the least share of the easiest level.")
    window: Count = about(10, "`adaptive`: how many steps back it looks for signal.")
    half_life: Count = about(25, "`history`: a result counts half after this many steps with signal.")
    uniform_share: Annotated[float, Field(gt=0, le=1)] = about(0.25, "`history`: the share of groups drawn uniformly.")


class TeacherSettings(Section):
    policy: str | None = about(None, "Plays one member of each group: expert, FILE.py:FUNCTION or openai:MODEL.")
    weight: Positive = about(1.0, "Multiplies the loss on the teacher's tokens.")
    steps: Count | None = about(None, "The teacher plays in this many first steps. Unset: in all.")


class DistillSettings(Section):
    source: Text | None = about(None, "Scores the policy's own tokens: a REF, a model, or a vLLM server's URL.")
    weight: Annotated[float, Field(ge=0, le=1)] = about(1.0, "Its share of the loss. The reward has the rest.")
    server: Text | None = about(None, "The URL of a vLLM server, one of whose models `source` then names.")

    @property
    def share(self) -> float:
        """`weight`, or 0 in a run that does not distil."""
        return self.weight if self.source else 0.0


class TrainSettings(Section):
    steps: Count = about(100, "Training steps.")
    num_train_epochs: Annotated[float, Field(gt=0, le=2**16)] | None = about(
        None, "Passes over the tasks, in place of `steps`."
    )
    groups_per_step: Width = about(4, "Tasks in each step.")
    learning_rate: Positive | None = about(None, "Unset: 1e-4 for a LoRA, 1e-6 for all weights.")
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = about("constant", "The rate after the warm-up.")
    warmup_ratio: Share = about(0.0, "The share of steps, rounded up, over which the rate rises in a line.")
    adam_beta1: Share = about(0.9, "AdamW.")
    adam_beta2: Share = about(0.999, "AdamW.")
    adam_epsilon: Positive = about(1e-8, "AdamW.")
    weight_decay: NonNegative = about(0.0, "AdamW.")
    max_grad_norm: NonNegative = about(1.0, "0 is no clipping.")
    guard: bool | None = about(
        None, "Shrink an update that overshoots, and make none without a gradient. Unset: on in a new `train` run."
    )
    gradient_checkpointing: bool = about(False, "Less memory for one more forward pass.")
    micro_batch_tokens: Count | None = about(
        None, "Tokens in a pass. Unset: 640 on a CPU, 8,192 on a GPU or 1.5 times the longest episode, if that fits."
    )
    sharding: Literal["ddp", "fsdp2"] = about("ddp", "With several processes: each holds the model, or a share of it.")
    lag: Annotated[int, Field(ge=0, le=1)] = about(0, "1 plays the next step's episodes while this step trains.")
    from_run: str | None = about(None, "A run whose stored episodes are the first training data.")
    allow_off_policy: bool = about(False, "Let `train --from-run` use episodes that another policy played.")


class WarmStartSettings(Section):
    """For `sft` and `dpo`, which also read the optimiser's settings from `train`."""

    data: str | None = about(None, "A file of examples, or a Hub data set, in place of `train.from_run`.")
    prompt: str | None = about(None, "As `data.prompt`, for that file. Empty: `dpo` finds it in what both sides share.")
    answer: str | None = about(
        None, "The column of the reply, or of the chosen one. Empty: `sft` learns `prompt` whole."
    )
    batch_size: Count = about(8, "Examples in each step.")
    min_reward: float | None = about(
        None, "`sft --from-run` imitates nothing below this. Unset: successes only, or if there are none, the mean."
    )
    dpo_beta: Positive = about(0.1, "DPO's beta.")
    dpo_loss_type: Literal["sigmoid", "hinge", "ipo", "apo_zero", "apo_down"] = about("sigmoid", "TRL's `loss_type`.")


class EvalSettings(Section):
    eval_steps: Natural = about(10, "Validate every this many steps, and at the end. 0: only at the start and end.")
    val_tasks: Count | None = about(64, "At most this many `val` tasks. Unset: all.")
    test_tasks: Count | None = about(None, "At most this many `test` tasks. Unset: all.")
    num_generations: Width = about(1, "Episodes for each task in each pass.")
    temperature: NonNegative = about(0.0, "0 is greedy.")
    passes: Width = about(1, "Repeat the evaluation, and report the spread between passes.")


class CheckpointSettings(Section):
    save_steps: Count = about(10, "Save every this many steps, at each validation and at the end.")
    save_total_limit: Count | None = about(
        2, "Keep the last this many, the best, and any that a run starts or distils from."
    )
    metric_for_best_model: str = about("reward", "`reward`, `success` or a reward part, on `val`.")
    greater_is_better: bool = about(True, "The direction of that metric.")


class SourceSettings(Section):
    """One source of a mixture, with the sections in which sources may differ."""

    weight: NonNegative = about(1.0, "Its share of the groups, relative to the other sources. 0 only evaluates it.")
    env: EnvSettings = Field(default_factory=EnvSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    reward: RewardSettings = Field(default_factory=RewardSettings)
    judge: JudgeSettings = Field(default_factory=JudgeSettings)
    sandbox: SandboxSettings = Field(default_factory=SandboxSettings)
    rollout: RolloutSettings = Field(default_factory=RolloutSettings)
    curriculum: CurriculumSettings = Field(default_factory=CurriculumSettings)
    teacher: TeacherSettings = Field(default_factory=TeacherSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)


SOURCE_SECTIONS = tuple(name for name in SourceSettings.model_fields if name != "weight")


class Settings(Section):
    run: RunSettings = Field(default_factory=RunSettings)
    env: EnvSettings = Field(default_factory=EnvSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    reward: RewardSettings = Field(default_factory=RewardSettings)
    judge: JudgeSettings = Field(default_factory=JudgeSettings)
    api: ApiSettings = Field(default_factory=ApiSettings)
    sandbox: SandboxSettings = Field(default_factory=SandboxSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    rollout: RolloutSettings = Field(default_factory=RolloutSettings)
    sampler: SamplerSettings = Field(default_factory=SamplerSettings)
    ray: RaySettings = Field(default_factory=RaySettings)
    grpo: GrpoSettings = Field(default_factory=GrpoSettings)
    curriculum: CurriculumSettings = Field(default_factory=CurriculumSettings)
    teacher: TeacherSettings = Field(default_factory=TeacherSettings)
    distill: DistillSettings = Field(default_factory=DistillSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    warm_start: WarmStartSettings = Field(default_factory=WarmStartSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    mix: dict[str, SourceSettings] = Field(default_factory=dict)
