//! From a recipe to a job: the model, the data, the devices, the budgets and the plan.

mod added_tokens;
pub mod bench_hooks;
pub mod budgets;
pub mod data;
pub mod disk_costs;
pub mod environment;
mod fit;
pub mod inherit;
pub mod job;
pub mod machine;
#[cfg(feature = "burn")]
pub mod own_layers;
pub mod prepare;
pub mod recipe_file;
pub mod source;
mod steps;
pub mod workers;
