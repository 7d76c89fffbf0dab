//! Machines to plan for. `built_in` has the figures of common cards and hosts, and `file` reads a
//! user's own over them.

mod built_in;
mod file;
mod profile;

use std::path::Path;

use crate::error::excerpt;
use crate::{ByteSize, Error, Result};
pub use built_in::Datasheet;
use profile::{GB, GIB, RESERVED_VRAM, TERA};
pub use profile::{GpuProfile, MachineProfile};

/// What a desktop takes of a machine's memory. A run also leaves it a sixteenth.
const SYSTEM_RAM: u64 = 2 * GIB;

impl MachineProfile {
    /// The built-in machine of this name, or else the machine file at this path.
    pub fn find(name_or_path: &str) -> Result<Self> {
        if let Some(machine) = built_in::machine(name_or_path) {
            return Ok(machine);
        }
        let help = format!("give {}; or the path of a machine file", built_in::names());
        let path = Path::new(name_or_path);
        if path.try_exists().is_ok_and(|exists| !exists) {
            let name = excerpt(name_or_path);
            let problem = format!("\"{name}\" is neither a built-in machine nor a file");
            return Err(Error::new(problem, help));
        }
        file::read(path, &help)
    }

    /// The same with this much memory installed, of which the system keeps a part.
    pub fn with_installed_ram(self, ByteSize(installed): ByteSize) -> Result<Self> {
        let kept = SYSTEM_RAM + installed / 16;
        if installed <= kept {
            let problem =
                format!("a machine with {} of RAM has none to spare", ByteSize(installed));
            return Err(Error::new(problem, "give all of its memory, as in --ram 64GiB"));
        }
        Ok(Self { ram: Some(installed - kept), ..self })
    }

    /// `ram`, or else what such a machine commonly has: 128 GiB a card, or 64 GiB for a card of
    /// 12 GiB or less, up to 768 GiB in all.
    pub fn assumed_ram(&self) -> u64 {
        let share = |gpu: &GpuProfile| if gpu.vram <= 12 * GIB - RESERVED_VRAM { 64 } else { 128 };
        self.ram.unwrap_or_else(|| self.gpus.iter().map(share).sum::<u64>().min(768) * GIB)
    }
}
