//! `[output]`.

use std::path::PathBuf;

use crate::Result;
use crate::recipe::key::{COUNT, Key, set, set_some, text, whole};
use crate::recipe::values::{Method, SaveEvery, SavedType};
use crate::toml_file::Setting;

/// The `[output]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct OutputSection {
    /// The run's folder.
    pub dir: PathBuf,
    /// The type that a whole model is saved in, if the user has named one.
    pub dtype: Option<SavedType>,
    /// How often a checkpoint is saved.
    pub save_every: SaveEvery,
    /// How many of the newest checkpoints stay.
    pub keep_checkpoints: usize,
    /// How many held-out prompts the report shows the answers to.
    pub samples: usize,
}

impl OutputSection {
    /// The defaults, for a run in `dir`.
    pub(super) fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            dtype: None,
            save_every: SaveEvery::Seconds(30 * 60),
            keep_checkpoints: 2,
            samples: 3,
        }
    }
}

pub(super) const KEYS: &[Key<OutputSection>] = &[
    Key {
        name: "dir",
        read: |output, setting| set(&mut output.dir, setting.path()),
        write: |output| text(output.dir.display()),
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "dtype",
        read: |output, setting| set_some(&mut output.dtype, setting.choice()),
        write: |output| text(output.dtype.unwrap_or(SavedType::Source)),
        check: |output, setting, job| {
            if job.method == Method::Lora && output.dtype != Some(SavedType::Source) {
                let fault = "is for a full fine-tune, and an adapter is always in f32";
                let help = "remove it; rpipe merge --dtype sets the type of a merged model";
                return Err(setting.error(fault, help));
            }
            Ok(())
        },
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "save_every",
        other_names: &["save_steps"],
        read: |output, setting| set(&mut output.save_every, save_every(setting)),
        write: |output| match output.save_every {
            SaveEvery::Steps(steps) => whole(steps),
            other => text(other),
        },
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "keep_checkpoints",
        other_names: &["save_total_limit"],
        read: |output, setting| set(&mut output.keep_checkpoints, setting.whole(COUNT)),
        write: |output| whole(output.keep_checkpoints),
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "samples",
        read: |output, setting| set(&mut output.samples, setting.whole(0..=64)),
        write: |output| whole(output.samples),
        may_change_on_resume: true,
        ..Key::PLAIN
    },
];

fn save_every(setting: &Setting) -> Result<SaveEvery> {
    let Some(text) = setting.value.as_str() else {
        return setting.whole(COUNT).map(SaveEvery::Steps);
    };
    let wanted = r#"a number of steps, a time such as "90s", "30m" or "2h", or "never""#;
    SaveEvery::from_words(text).ok_or_else(|| setting.expected(wanted))
}
