//! `rpipe data`: what a recipe will train on.

use std::io::{BufWriter, ErrorKind, IsTerminal, stdout};

use rpipe::{Data, Recipe};

use crate::Format;
use crate::failure::{Failure, Result, answer};
use crate::progress::Preparing;

pub fn run(recipe: &Recipe, format: Format) -> Result<()> {
    let mut preparing = Preparing::default();
    let data = Data::new(recipe, |event| preparing.show(event))?;
    preparing.clear();
    match format {
        Format::Text if wants_colour() => answer(&format!("{data:#}")),
        Format::Text => answer(&data.to_string()),
        Format::Json => match data.write_json(BufWriter::new(stdout().lock())) {
            Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
                Err(Failure::running(format!("cannot write the result: {cause}")))
            }
            _ => Ok(()),
        },
    }
}

fn wants_colour() -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let can_show = stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|t| t != "dumb");
    !is_set("NO_COLOR") && (can_show || is_set("CLICOLOR_FORCE"))
}
