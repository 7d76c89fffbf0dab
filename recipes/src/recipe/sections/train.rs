//! `[train]`.

use crate::Result;
use crate::recipe::key::{
    COUNT, JobKind, Key, Rival, is_share, not_negative, number, positive, set, set_some, text,
    whole,
};
use crate::recipe::values::{
    Length, LrSchedule, Method, Objective, OptimizerState, Precision, Update, Warmup,
};
use crate::toml_file::{self, Setting};

const LORA_LEARNING_RATE: f64 = 2e-4;
const FULL_LEARNING_RATE: f64 = 1e-5;
/// For the other objectives. The second is TRL's.
const LORA_PREFERENCE_RATE: f64 = 1e-5;
const FULL_PREFERENCE_RATE: f64 = 1e-6;

/// The `[train]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct TrainSection {
    /// What is trained.
    pub method: Method,
    /// What it is trained for.
    pub objective: Objective,
    /// `epochs` or `steps`.
    pub length: Length,
    /// Examples per optimizer step, over all workers.
    pub batch_size: usize,
    /// The peak of the curve; see [`TrainSection::learning_rate_at`].
    pub learning_rate: f64,
    /// The curve after warm-up.
    pub lr_schedule: LrSchedule,
    /// Where that curve ends, as a share of the peak.
    pub min_lr_ratio: f64,
    /// `warmup_ratio` or `warmup_steps`.
    pub warmup: Warmup,
    /// AdamW's decoupled decay.
    pub weight_decay: f64,
    /// AdamW's decay rates for the first and second moments.
    pub betas: [f64; 2],
    /// AdamW's guard against division by zero.
    pub epsilon: f64,
    /// The cap on the global gradient norm. `None`, written as 0, turns clipping off.
    pub max_grad_norm: Option<f64>,
    /// Which weights a step's gradient is taken on.
    pub update: Update,
    /// The type that the devices compute in.
    pub precision: Precision,
    /// How the optimizer keeps its moments.
    pub optimizer_state: OptimizerState,
    /// The steps between evaluations, if not an epoch. Set only with held-out data.
    pub eval_every: Option<u64>,
    /// After so many evaluations with no new best, the run ends. Its best is then the result.
    pub early_stopping: Option<u64>,
    /// The seed of every random draw but the split's.
    pub seed: u64,
}

impl Default for TrainSection {
    fn default() -> Self {
        Self {
            method: Method::Lora,
            objective: Objective::Sft,
            length: Length::Epochs(1.0),
            batch_size: 16,
            learning_rate: LORA_LEARNING_RATE,
            lr_schedule: LrSchedule::Cosine,
            min_lr_ratio: 0.0,
            warmup: Warmup::Ratio(0.05),
            weight_decay: 0.0,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            max_grad_norm: Some(1.0),
            update: Update::Exact,
            precision: Precision::Auto,
            optimizer_state: OptimizerState::F32,
            eval_every: None,
            early_stopping: None,
            seed: 42,
        }
    }
}

pub(super) const KEYS: &[Key<TrainSection>] = &[
    Key {
        name: "method",
        other_names: &["adapter", "finetuning_type", "use_peft"],
        read: |train, setting| {
            train.method = method(setting)?;
            if train.method == Method::Full {
                train.learning_rate = FULL_LEARNING_RATE;
            }
            Ok(())
        },
        write: |train| text(train.method),
        ..Key::PLAIN
    },
    Key {
        name: "objective",
        other_names: &["rl", "stage", "rlhf_type"],
        read: |train, setting| {
            train.objective = setting.choice()?;
            train.learning_rate = match (train.objective, train.method) {
                (Objective::Sft, _) => train.learning_rate,
                (_, Method::Lora) => LORA_PREFERENCE_RATE,
                (_, Method::Full) => FULL_PREFERENCE_RATE,
            };
            Ok(())
        },
        write: |train| text(train.objective),
        ..Key::PLAIN
    },
    Key {
        name: "epochs",
        other_names: &["num_epochs", "num_train_epochs"],
        read: |train, setting| {
            let epochs = setting.number("a number above 0, up to 1000000", |x| x > 0.0 && x <= 1e6);
            set(&mut train.length, epochs.map(Length::Epochs))
        },
        write: |train| match train.length {
            Length::Epochs(epochs) => number(epochs),
            Length::Steps(_) => None,
        },
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "steps",
        other_names: &["max_steps"],
        read: |train, setting| set(&mut train.length, setting.whole(COUNT).map(Length::Steps)),
        write: |train| match train.length {
            Length::Steps(steps) => whole(steps),
            Length::Epochs(_) => None,
        },
        rival: Some(Rival::WinsOver("epochs")),
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "batch_size",
        other_names: &["per_device_train_batch_size", "micro_batch_size", "global_batch_size"],
        read: |train, setting| set(&mut train.batch_size, setting.whole(COUNT)),
        write: |train| whole(train.batch_size),
        check: |train, setting, _| {
            if train.objective == Objective::Kto && train.batch_size < 2 {
                let fault =
                    "is too few for KTO, which compares each answer with another row's prompt";
                return Err(setting.error(fault, "set it to 4 or more"));
            }
            Ok(())
        },
        ..Key::PLAIN
    },
    Key {
        name: "learning_rate",
        other_names: &["lr"],
        read: |train, setting| set(&mut train.learning_rate, not_negative(setting)),
        write: |train| number(train.learning_rate),
        ..Key::PLAIN
    },
    Key {
        name: "lr_schedule",
        other_names: &["scheduler", "lr_scheduler", "lr_scheduler_type"],
        read: |train, setting| set(&mut train.lr_schedule, setting.choice()),
        write: |train| text(train.lr_schedule),
        ..Key::PLAIN
    },
    Key {
        name: "min_lr_ratio",
        other_names: &["min_lr_rate", "cosine_min_lr_ratio", "min_lr"],
        read: |train, setting| set(&mut train.min_lr_ratio, ratio(setting)),
        write: |train| number(train.min_lr_ratio).filter(|_| train.min_lr_ratio > 0.0),
        check: |train, setting, _| {
            if train.min_lr_ratio > 0.0 && train.lr_schedule == LrSchedule::Constant {
                let fault = "has no meaning, as train.lr_schedule is \"constant\"";
                return Err(setting.error(fault, "remove one of the two"));
            }
            Ok(())
        },
        ..Key::PLAIN
    },
    Key {
        name: "warmup_ratio",
        other_names: &["warmup"],
        read: |train, setting| set(&mut train.warmup, ratio(setting).map(Warmup::Ratio)),
        write: |train| match train.warmup {
            Warmup::Ratio(ratio) => number(ratio),
            Warmup::Steps(_) => None,
        },
        ..Key::PLAIN
    },
    Key {
        name: "warmup_steps",
        read: |train, setting| {
            set(&mut train.warmup, setting.whole(0..=*COUNT.end()).map(Warmup::Steps))
        },
        write: |train| match train.warmup {
            Warmup::Steps(steps) => whole(steps),
            Warmup::Ratio(_) => None,
        },
        rival: Some(Rival::ConflictsWith("warmup_ratio")),
        ..Key::PLAIN
    },
    Key {
        name: "weight_decay",
        read: |train, setting| set(&mut train.weight_decay, not_negative(setting)),
        write: |train| number(train.weight_decay),
        ..Key::PLAIN
    },
    Key {
        name: "betas",
        other_names: &["adam_beta1", "adam_beta2"],
        read: |train, setting| set(&mut train.betas, betas(setting)),
        write: |train| Some(train.betas.to_vec().into()),
        ..Key::PLAIN
    },
    Key {
        name: "epsilon",
        other_names: &["eps", "adam_epsilon"],
        read: |train, setting| set(&mut train.epsilon, positive(setting)),
        write: |train| number(train.epsilon),
        ..Key::PLAIN
    },
    Key {
        name: "max_grad_norm",
        other_names: &["grad_clip", "gradient_clipping"],
        read: |train, setting| {
            set(
                &mut train.max_grad_norm,
                not_negative(setting).map(|norm| (norm > 0.0).then_some(norm)),
            )
        },
        write: |train| number(train.max_grad_norm.unwrap_or(0.0)),
        ..Key::PLAIN
    },
    Key {
        name: "update",
        read: |train, setting| set(&mut train.update, setting.choice()),
        write: |train| text(train.update),
        check: |train, setting, _| {
            if train.objective == Objective::Grpo && train.update == Update::Delayed {
                let fault = "does not suit GRPO, whose answers wait for every update";
                return Err(setting.error(fault, "remove it"));
            }
            Ok(())
        },
        ..Key::PLAIN
    },
    Key {
        name: "precision",
        other_names: &["bf16", "fp16", "dtype", "torch_dtype", "mixed_precision"],
        read: |train, setting| set(&mut train.precision, setting.choice()),
        write: |train| text(train.precision),
        check: |train, setting, _| {
            if train.objective == Objective::Grpo && train.precision == Precision::Fp8 {
                let fault = "does not suit GRPO, as each answer would depend on the others";
                return Err(setting.error(fault, "set it to \"int8\" or \"bf16\""));
            }
            Ok(())
        },
        ..Key::PLAIN
    },
    Key {
        name: "optimizer_state",
        read: |train, setting| set(&mut train.optimizer_state, setting.choice()),
        write: |train| text(train.optimizer_state),
        ..Key::PLAIN
    },
    Key {
        name: "eval_every",
        other_names: &["eval_steps"],
        read: |train, setting| set_some(&mut train.eval_every, setting.whole(COUNT)),
        write: |train| train.eval_every.and_then(whole),
        check: needs_held_out_rows,
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "early_stopping",
        other_names: &[
            "early_stopping_patience",
            "early_stopping_steps",
            "patience",
            "load_best_model_at_end",
        ],
        read: |train, setting| set_some(&mut train.early_stopping, setting.whole(COUNT)),
        write: |train| train.early_stopping.and_then(whole),
        check: |train, setting, job| {
            if !job.keeps_checkpoints {
                let fault =
                    "needs a checkpoint of the best step, and output.save_every is \"never\"";
                return Err(setting.error(fault, "remove one of the two"));
            }
            needs_held_out_rows(train, setting, job)
        },
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "seed",
        read: |train, setting| set(&mut train.seed, setting.whole(0..=i64::MAX)),
        write: |train| whole(train.seed),
        ..Key::PLAIN
    },
];

fn needs_held_out_rows(_: &TrainSection, setting: &Setting, job: &JobKind) -> Result<()> {
    if !job.has_held_out_rows {
        let help = format!("set data.eval or data.eval_share, or remove {}", setting.key);
        return Err(setting.error("has no held-out data to evaluate", help));
    }
    Ok(())
}

fn ratio(setting: &Setting) -> Result<f64> {
    setting.number("a number from 0 to 1", |x| (0.0..=1.0).contains(&x))
}

fn method(setting: &Setting) -> Result<Method> {
    if setting.value.as_str().is_some_and(|word| word.eq_ignore_ascii_case("qlora")) {
        return Err(setting.error(
            "is not a method",
            "for QLoRA, set train.method to \"lora\" and model.quantize to \"nf4\"",
        ));
    }
    setting.choice()
}

fn betas(setting: &Setting) -> Result<[f64; 2]> {
    let items = setting.value.as_array().into_iter().flatten();
    match items.map(toml_file::number).collect::<Vec<_>>()[..] {
        [Some(first), Some(second)] if is_share(first) && is_share(second) => Ok([first, second]),
        _ => Err(setting.expected("two numbers, at least 0 and below 1, such as [0.9, 0.999]")),
    }
}
