//! What the planner and the simulator are told about a machine.

/// About what one core can copy. A slower link or disk leaves it free part of the time.
const CORE_BYTES_PER_SECOND: f64 = 4e9;

/// Workers, and their host.
#[derive(Clone, Debug)]
pub struct Machine {
    /// At least one.
    pub workers: Vec<Worker>,
    /// Where the state lives.
    pub host: Host,
    /// A delay between two workers that occupies neither.
    pub hop_seconds: f64,
}

/// A GPU, or a share of the CPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Worker {
    /// Bytes that it may use.
    pub vram: usize,
    /// The rate of its passes.
    pub flops_per_second: f64,
    /// The rate of its link to the host, in each direction.
    pub link_bytes_per_second: f64,
    /// How many of the host's cores its passes take. If any, its copies and the disk take some too.
    pub cores: usize,
}

impl Machine {
    /// How much of a core it takes to move bytes at `rate`, where workers need the cores.
    pub(crate) fn cores_to_move(&self, rate: f64) -> f64 {
        if self.workers[0].cores == 0 { 0.0 } else { (rate / CORE_BYTES_PER_SECOND).min(1.0) }
    }
}

/// The two tiers behind the workers, and the optimizer.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// Bytes that the host's buffers may take.
    pub ram: usize,
    /// What may be on disk.
    pub spill: Spill,
    /// The room there. A layout that needs more is chosen only if all do.
    pub disk: usize,
    /// At least one.
    pub cores: usize,
    /// How fast it is.
    pub rates: HostRates,
}

/// In bytes a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostRates {
    /// All that the links, the disk and the optimizer can move together.
    pub memory: f64,
    /// What a sum or an update reads and writes.
    pub optimizer: f64,
    /// The disk's reads.
    pub read: f64,
    /// Its writes.
    pub write: f64,
}

impl HostRates {
    /// A host that takes no time.
    pub const INSTANT: Self = Self {
        memory: f64::INFINITY,
        optimizer: f64::INFINITY,
        read: f64::INFINITY,
        write: f64::INFINITY,
    };
}

/// What may be on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spill {
    /// Nothing.
    Nothing,
    /// Frozen weights, which are in the checkpoint's files already.
    Frozen,
    /// Whatever RAM cannot hold.
    Overflow,
    /// All state, whatever would fit.
    Everything,
}
