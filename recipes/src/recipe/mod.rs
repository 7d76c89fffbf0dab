//! The recipe as checked types. `settings` gathers the raw keys, and `unknown` refuses the wrong ones.
//! `sections` states each key: its default, its range and how it is written back. `resume` holds a
//! recipe against the one that a run began with.

mod key;
mod load;
mod resume;
mod rewards;
mod sections;
mod settings;
mod sources;
mod unknown;
mod values;
mod yaml;

pub use load::engine_sections;
pub use resume::UNDO_THE_CHANGE;
pub use rewards::{Reward, RewardCommand, RewardRule, RewardSource};
pub use sections::{
    DataSection, DpoSection, GrpoSection, HardwareSection, KtoSection, LoraSection, ModelSection,
    OutputSection, Recipe, TrainSection,
};
pub use sources::{Columns, DataSource, Eval, Origin, Source};
pub use values::*;
