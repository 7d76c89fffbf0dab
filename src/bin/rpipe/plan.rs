//! `rpipe plan`: what a recipe will take, here or on another machine.

use std::path::Path;

use rpipe::{Event, Plan, Recipe};

use super::failure::{Result, answer, write_picture};
use super::progress::Preparing;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OutputFormat {
    Text,
    Json,
}

pub fn run(
    recipe: &Recipe,
    machine: Option<&str>,
    ram: Option<&str>,
    svg: Option<&Path>,
    format: OutputFormat,
) -> Result<()> {
    let mut preparing = Preparing::default();
    let observer = |event: Event| preparing.show(event);
    let plan = match (machine, ram) {
        (Some(machine), Some(ram)) => Plan::for_machine_with_ram(recipe, machine, ram, observer),
        (Some(machine), None) => Plan::for_machine(recipe, machine, observer),
        (None, _) => Plan::new(recipe, observer),
    }?;
    preparing.clear();
    svg.map(|path| write_picture(path, &plan.to_svg())).transpose()?;
    answer(&match format {
        OutputFormat::Text => plan.to_string(),
        OutputFormat::Json => plan.to_json(),
    })
}
