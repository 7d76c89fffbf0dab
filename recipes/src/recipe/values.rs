//! The types of single settings, with their spellings.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::Error;
use crate::error::excerpt;

use crate::toml_file::Choice;

/// Declares each word once, for reading, writing and error messages alike.
macro_rules! choices {
    ($($(#[$doc:meta])+ $name:ident { $($(#[$item_doc:meta])+ $item:ident = $word:literal,)+ })+) => {$(
        $(#[$doc])+
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name {
            $($(#[$item_doc])+ $item,)+
        }

        impl Choice for $name {
            const ALL: &'static [Self] = &[$(Self::$item),+];

            fn word(self) -> &'static str {
                match self {
                    $(Self::$item => $word,)+
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.word())
            }
        }
    )+};
}

choices! {
    /// `model.quantize`.
    Quantize {
        /// Frozen weights stay as the checkpoint has them.
        None = "none",
        /// E4M3, with a scale for every 128.
        Fp8 = "fp8",
        /// NormalFloat4, with a scale for every 64.
        Nf4 = "nf4",
    }
    /// `model.weights`.
    Weights {
        /// The model's safetensors.
        Checkpoint = "checkpoint",
        /// Seeded random values, which need `config.json` alone.
        Random = "random",
    }
    /// A key of `data.columns`, and the default name of that field in a row.
    Column {
        /// The user's turn.
        Prompt = "prompt",
        /// The assistant's turn.
        Completion = "completion",
        /// What the assistant thinks before its last turn.
        Reasoning = "reasoning",
        /// The system prompt.
        System = "system",
        /// Text that follows the prompt after a blank line.
        Input = "input",
        /// A whole chat.
        Messages = "messages",
        /// The tools that the assistant may call.
        Tools = "tools",
        /// A document.
        Text = "text",
        /// The better answer of a pair.
        Chosen = "chosen",
        /// The worse one.
        Rejected = "rejected",
        /// Whether an answer is a good one.
        Label = "label",
    }
    /// `train.objective`.
    Objective {
        /// Supervised fine-tuning.
        Sft = "sft",
        /// Direct preference optimisation, on pairs of answers.
        Dpo = "dpo",
        /// Kahneman-Tversky optimisation, on answers that are each good or bad.
        Kto = "kto",
        /// Group relative policy optimisation, on the rewards of the model's own answers.
        Grpo = "grpo",
    }
    /// `dpo.loss`.
    DpoLoss {
        /// The logistic loss of the DPO paper.
        Sigmoid = "sigmoid",
        /// IPO's squared loss, of the mean over each answer's tokens.
        Ipo = "ipo",
        /// SLiC's hinge.
        Hinge = "hinge",
    }
    /// The `kind` of a built-in reward.
    RewardKind {
        /// The answer's last number is the expected one.
        Number = "number",
        /// The answer is the expected text.
        ExactMatch = "exact_match",
        /// The answer matches a pattern.
        Regex = "regex",
    }
    /// `data.too_long`.
    TooLong {
        /// Keep the start of the row.
        Truncate = "truncate",
        /// Leave the row out.
        Drop = "drop",
        /// Refuse the job.
        Error = "error",
    }
    /// `data.train_on`.
    TrainOn {
        /// The assistant's turns, or the completion.
        Responses = "responses",
        /// Every token.
        All = "all",
    }
    /// `data.eval_overlap`: what becomes of held-out rows that are also training rows.
    Overlap {
        /// They are left out of evaluations.
        Drop = "drop",
        /// They are scored.
        Keep = "keep",
    }
    /// `output.dtype`.
    SavedType {
        /// Each tensor's type in the model's own files.
        Source = "source",
        /// bfloat16.
        Bf16 = "bf16",
        /// IEEE half precision.
        F16 = "f16",
        /// 32-bit floats, which lose nothing.
        F32 = "f32",
    }
    /// `train.method`.
    Method {
        /// A low-rank adapter on frozen weights.
        Lora = "lora",
        /// Every weight.
        Full = "full",
    }
    /// `train.lr_schedule`.
    LrSchedule {
        /// Half a cosine, down to zero.
        Cosine = "cosine",
        /// A straight line down to zero.
        Linear = "linear",
        /// No decay.
        Constant = "constant",
    }
    /// `train.update`.
    Update {
        /// Each step sees all earlier updates.
        Exact = "exact",
        /// Each step sees all but the latest update, which runs beside it.
        Delayed = "delayed",
    }
    /// `train.optimizer_state`.
    OptimizerState {
        /// Moments at full precision.
        F32 = "f32",
        /// A byte for each, scaled by blocks.
        EightBit = "8bit",
    }
    /// `hardware.placement`.
    Placement {
        /// State goes to disk only where RAM is short.
        Auto = "auto",
        /// All state is on disk.
        Nvme = "nvme",
    }
    /// `train.precision`.
    Precision {
        /// bf16 on CUDA, f32 on the CPU.
        Auto = "auto",
        /// 32-bit floats.
        F32 = "f32",
        /// bfloat16, summed in f32.
        Bf16 = "bf16",
        /// IEEE half precision, summed in the same where that is safe, with loss scaling.
        F16 = "f16",
        /// bfloat16, with 8-bit factors in the layers' products.
        Fp8 = "fp8",
        /// The same, with rotated INT8 factors.
        Int8 = "int8",
    }
}

impl FromStr for SavedType {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self, Error> {
        Self::from_word(word).ok_or_else(|| {
            let problem = format!("\"{}\" is not a type to save in", excerpt(word));
            Error::new(problem, format!("write one of {}", Self::words().join(", ")))
        })
    }
}

/// `model.path`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ModelPath {
    /// A local folder.
    Folder(PathBuf),
    /// `owner/name` on the Hugging Face hub.
    Hub(String),
}

impl fmt::Display for ModelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(f),
            Self::Hub(name) => name.fmt(f),
        }
    }
}

/// `model.chat_template`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChatTemplate {
    /// The model's own, if it has one.
    Model,
    /// rpipe's own ChatML.
    ChatMl,
    /// A Jinja file.
    File(PathBuf),
    /// That of the adapter in this folder, which `lora.from` continues.
    Adapter(PathBuf),
    /// No template: a prompt and its completion are joined as they are.
    None,
}

/// `lora.targets`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Targets {
    /// Every linear layer but the head.
    AllLinear,
    /// Module names such as `q_proj`; never empty.
    Modules(Vec<String>),
}

/// How long a run is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    /// Passes over the data; a fraction is rounded up to a whole step.
    Epochs(f64),
    /// Optimizer steps, over as many epochs as they take.
    Steps(u64),
}

/// How long the learning rate climbs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Warmup {
    /// A share of the run, rounded up to a whole step.
    Ratio(f64),
    /// A number of steps.
    Steps(u64),
}

/// `output.save_every`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaveEvery {
    /// After each step whose number is a multiple of this.
    Steps(u64),
    /// After the first step that ends this long after the last save.
    Seconds(u64),
    /// Only when the run is cut short.
    Never,
}

const TIME_UNITS: [(&str, u64); 4] = [("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)];

impl SaveEvery {
    /// Reads `never`, or a time such as `1.5h`.
    pub(super) fn from_words(text: &str) -> Option<Self> {
        if text == "never" {
            return Some(Self::Never);
        }
        let (number, scale) =
            TIME_UNITS.iter().find_map(|(unit, scale)| Some((text.strip_suffix(unit)?, *scale)))?;
        let seconds = number.trim().parse::<f64>().ok()? * scale as f64;
        (1.0..1e9).contains(&seconds).then(|| Self::Seconds(seconds.round() as u64))
    }
}

impl fmt::Display for SaveEvery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Steps(1) => f.write_str("step"),
            Self::Steps(steps) => write!(f, "{steps} steps"),
            Self::Seconds(seconds) => {
                let whole = TIME_UNITS.into_iter().find(|unit| seconds.is_multiple_of(unit.1));
                let (unit, scale) = whole.unwrap_or(("s", 1));
                write!(f, "{}{unit}", seconds / scale)
            }
            Self::Never => f.write_str("never"),
        }
    }
}

/// `hardware.devices`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Devices {
    /// Every usable GPU, or else one CPU worker.
    Auto,
    /// One worker for each entry; never empty. A device may appear more than once.
    List(Vec<DeviceName>),
}

/// The device of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceName {
    /// `cpu`.
    Cpu,
    /// `cuda:N`.
    Cuda(usize),
    /// `vulkan:N`.
    Vulkan(usize),
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name.split_once(':').map(|(kind, ordinal)| (kind, ordinal.parse::<u16>())) {
            Some(("cuda", Ok(ordinal))) => Ok(Self::Cuda(ordinal.into())),
            Some(("vulkan", Ok(ordinal))) => Ok(Self::Vulkan(ordinal.into())),
            None if name == "cpu" => Ok(Self::Cpu),
            _ => Err(Error::new(
                format!("\"{}\" is not a device", excerpt(name)),
                "write \"auto\", or a list such as [\"cuda:0\", \"cuda:1\"], [\"vulkan:0\"] or [\"cpu\"]",
            )),
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Vulkan(ordinal) => write!(f, "vulkan:{ordinal}"),
        }
    }
}
