//! `rpipe completions`: a script with which a shell completes commands and flags.

use clap::{Args, Command};
use clap_complete::Shell;

use super::failure::{Result, answer};

#[derive(Args)]
#[command(after_help = "To install it:
  bash  echo 'eval \"$(rpipe completions bash)\"' >> ~/.bashrc
  zsh   echo 'eval \"$(rpipe completions zsh)\"' >> ~/.zshrc
  fish  rpipe completions fish > ~/.config/fish/completions/rpipe.fish")]
pub struct Arguments {
    /// The shell
    shell: Shell,
}

pub fn run(arguments: &Arguments, mut command: Command) -> Result<()> {
    // Not straight to stdout, as the generator panics if nobody is reading that any more.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "rpipe", &mut script);
    answer(String::from_utf8_lossy(&script).trim_end())
}
