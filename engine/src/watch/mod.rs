//! The watchdog: `stalls` finds a task that takes far too long, and `pace` a worker that has slowed.

mod pace;
mod stalls;

pub(crate) use pace::Pace;
pub use stalls::Watchdog;
