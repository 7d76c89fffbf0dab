//! Whether a device matches the CPU, remembered between runs.

use std::fmt::Display;
use std::hash::Hash;

use super::OpCheck;
use crate::cache::Entry;
use crate::{Error, Result};

/// That on one device, in one precision. Only a pass is remembered.
pub(crate) struct Verdict {
    device: String,
    pass: Entry,
}

impl Verdict {
    /// A pass is kept on the cache's `shelf`, and holds until any of `inputs` changes.
    pub fn new(device: impl Display, shelf: &str, inputs: impl Hash) -> Self {
        Self { device: device.to_string(), pass: Entry::new(shelf, "verified", inputs) }
    }

    /// Unless the device has passed before, judges it by what `check` finds.
    pub fn verify(&self, check: impl FnOnce() -> Result<Vec<OpCheck>>) -> Result<()> {
        if self.pass.read().is_some() {
            return Ok(());
        }
        self.judge(&check()?)
    }

    /// Refuses the device if any of `checks` failed.
    pub fn judge(&self, checks: &[OpCheck]) -> Result<()> {
        let wrong: Vec<_> = checks
            .iter()
            .filter(|op| !op.passed())
            .map(|op| format!("{} (error {:.1e}, limit {:.1e})", op.name, op.error, op.limit))
            .collect();
        if wrong.is_empty() {
            self.pass.write(self.device.as_bytes());
            return Ok(());
        }
        self.pass.forget();
        Err(Error::setup(
            format!("{} does not match the CPU in {}", self.device, wrong.join(", ")),
            "undo any overclocking and update the driver; if that does not help, report it with the \
             output of `rpipe doctor`",
        ))
    }
}
