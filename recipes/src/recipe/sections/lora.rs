//! `[lora]`.

use std::path::PathBuf;

use toml::Value;

use crate::Result;
use crate::recipe::key::{
    JobKind, Key, is_share, list, number, positive, set, set_some, text, whole,
};
use crate::recipe::values::{Method, Objective, Targets};
use crate::toml_file::Setting;

/// What `lora.train_modules` may name.
const WHOLE_MODULES: [&str; 2] = ["embed_tokens", "lm_head"];

/// The `[lora]` section.
///
/// An adapter named by `from` brings its own rank, alpha, targets and whole modules, so those
/// fields hold only what the user wrote. The methods of the same names give the values for a new
/// adapter.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoraSection {
    /// The inner size of each pair of matrices.
    pub rank: Option<usize>,
    /// The update is scaled by `alpha / rank`.
    pub alpha: Option<f64>,
    /// Whether it is scaled by `alpha / √rank` instead.
    pub use_rslora: Option<bool>,
    /// Whether each adapted row is normalised, and has a trained magnitude.
    pub use_dora: Option<bool>,
    /// The share of the adapter's inputs that is zeroed in training.
    pub dropout: f64,
    /// The linear layers that get an adapter.
    pub targets: Option<Targets>,
    /// The modules that are trained whole: `embed_tokens`, `lm_head` or both, in that order.
    pub train_modules: Vec<String>,
    /// The folder of a PEFT adapter to continue, or of a run that has one.
    pub from: Option<PathBuf>,
    /// See [`LoraSection::inherits`].
    pub inherit: Option<bool>,
    /// Whether that adapter may go on with other weights than it was trained on.
    pub any_base: bool,
}

impl LoraSection {
    /// Whether the template, its arguments, the EOS, the system prompt and the split default to the adapter's.
    pub fn inherits(&self) -> bool {
        self.from.is_some() && self.inherit.unwrap_or(true)
    }

    /// What a saved recipe says. A default written beside `from` would read back as the user's wish,
    /// against the adapter's.
    fn stated<T>(&self, written: Option<T>, or_default: T) -> Option<T> {
        if self.from.is_some() { written } else { Some(or_default) }
    }

    /// The rank, or its default.
    pub fn rank(&self) -> usize {
        self.rank.unwrap_or(16)
    }

    /// Alpha, or its default.
    pub fn alpha(&self) -> f64 {
        self.alpha.unwrap_or(32.0)
    }

    /// The targets, or their default.
    pub fn targets(&self) -> Targets {
        self.targets.clone().unwrap_or(Targets::AllLinear)
    }
}

pub(super) const KEYS: &[Key<LoraSection>] = &[
    Key {
        name: "rank",
        other_names: &["r", "lora_r"],
        read: |lora, setting| set_some(&mut lora.rank, setting.whole(1..=65_536)),
        write: |lora| whole(lora.stated(lora.rank, lora.rank())?),
        check: needs_lora,
        ..Key::PLAIN
    },
    Key {
        name: "alpha",
        read: |lora, setting| set_some(&mut lora.alpha, positive(setting)),
        write: |lora| number(lora.stated(lora.alpha, lora.alpha())?),
        check: needs_lora,
        ..Key::PLAIN
    },
    Key {
        name: "use_rslora",
        other_names: &["rslora", "peft_use_rslora"],
        read: |lora, setting| set_some(&mut lora.use_rslora, setting.flag()),
        write: |lora| lora.use_rslora.filter(|is_on| *is_on).map(Value::from),
        check: needs_lora,
        ..Key::PLAIN
    },
    Key {
        name: "use_dora",
        other_names: &["dora", "peft_use_dora"],
        read: |lora, setting| set_some(&mut lora.use_dora, setting.flag()),
        write: |lora| lora.use_dora.filter(|is_on| *is_on).map(Value::from),
        check: needs_lora,
        ..Key::PLAIN
    },
    Key {
        name: "dropout",
        read: |lora, setting| {
            set(&mut lora.dropout, setting.number("at least 0 and below 1", is_share))
        },
        write: |lora| number(lora.dropout),
        check: |lora, setting, job| {
            if lora.dropout > 0.0 && matches!(job.objective, Objective::Dpo | Objective::Kto) {
                let fault = "would add noise to every comparison with the reference";
                return Err(
                    setting.error(fault, "remove it; TRL also turns dropout off for DPO and KTO")
                );
            }
            needs_lora(lora, setting, job)
        },
        ..Key::PLAIN
    },
    Key {
        name: "targets",
        other_names: &[
            "target_modules",
            "lora_target",
            "lora_target_modules",
            "lora_target_linear",
        ],
        read: |lora, setting| set_some(&mut lora.targets, targets(setting)),
        write: |lora| match lora.stated(lora.targets.clone(), lora.targets())? {
            Targets::AllLinear => text("all-linear"),
            Targets::Modules(modules) => list(modules),
        },
        check: needs_lora,
        ..Key::PLAIN
    },
    Key {
        name: "train_modules",
        other_names: &["modules_to_save", "lora_modules_to_save", "additional_target"],
        read: |lora, setting| set(&mut lora.train_modules, train_modules(setting)),
        write: |lora| {
            let modules = &lora.train_modules;
            list(modules).filter(|_| !modules.is_empty())
        },
        check: needs_lora,
        ..Key::PLAIN
    },
    Key {
        name: "from",
        other_names: &["adapter_name_or_path", "lora_model_dir"],
        read: |lora, setting| set_some(&mut lora.from, setting.path()),
        write: |lora| text(lora.from.as_ref()?.display()),
        check: needs_lora,
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "inherit",
        read: |lora, setting| set_some(&mut lora.inherit, setting.flag()),
        write: |lora| lora.inherit.map(Value::from),
        check: needs_lora,
        ..Key::PLAIN
    },
    Key {
        name: "any_base",
        read: |lora, setting| set(&mut lora.any_base, setting.flag()),
        write: |lora| lora.any_base.then_some(true.into()),
        check: needs_lora,
        may_change_on_resume: true,
        ..Key::PLAIN
    },
];

fn needs_lora(_: &LoraSection, setting: &Setting, job: &JobKind) -> Result<()> {
    if job.method == Method::Full {
        let fault = "has no meaning, as train.method is \"full\"";
        return Err(setting.error(fault, "remove the [lora] section"));
    }
    Ok(())
}

fn targets(setting: &Setting) -> Result<Targets> {
    let modules = setting.list()?;
    Ok(if modules == ["all-linear"] { Targets::AllLinear } else { Targets::Modules(modules) })
}

fn train_modules(setting: &Setting) -> Result<Vec<String>> {
    let is_empty = setting.value.as_array().is_some_and(Vec::is_empty);
    let names = if is_empty { Vec::new() } else { setting.list()? };
    if !names.iter().all(|name| WHOLE_MODULES.contains(&name.as_str())) {
        return Err(setting.expected(r#"a list of "embed_tokens", "lm_head" or both"#));
    }
    Ok(WHOLE_MODULES.map(String::from).into_iter().filter(|name| names.contains(name)).collect())
}
