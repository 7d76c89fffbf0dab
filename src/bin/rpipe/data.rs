//! `rpipe data`: what a recipe will train on.

use std::io::{BufWriter, ErrorKind, IsTerminal, stdout};

use rpipe::{Data, Recipe};

use super::failure::{Failure, Result, answer};
use super::progress::Preparing;

/// What is printed: some lines for people, or examples as JSON.
pub enum Shown {
    Summary,
    Training,
    HeldOut,
}

pub fn run(recipe: &Recipe, shown: Shown) -> Result<()> {
    let mut preparing = Preparing::default();
    let data = Data::new(recipe, |event| preparing.show(event))?;
    preparing.clear();
    let out = || BufWriter::new(stdout().lock());
    let written = match shown {
        Shown::Summary if wants_colour() => return answer(&format!("{data:#}")),
        Shown::Summary => return answer(&data.to_string()),
        Shown::Training => data.write_json(out()),
        Shown::HeldOut => data.write_held_out_json(out()),
    };
    match written {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::running(format!("cannot write the result: {cause}")))
        }
        _ => Ok(()),
    }
}

fn wants_colour() -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let can_show = stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|t| t != "dumb");
    !is_set("NO_COLOR") && (can_show || is_set("CLICOLOR_FORCE"))
}
