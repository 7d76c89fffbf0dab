//! The layout's buffers as the offload manager sees them: what to pin, and what is scratch.

use std::path::Path;

use rpipe_offload::Home;
use rpipe_schedules::{Buffer, HostBuffer, Layout, Ring, Span};

use crate::source::Cache;
use crate::{Hardware, Model};

/// Each buffer that the manager keeps for the host, with its bytes and its home.
pub(super) fn homes(hardware: &Hardware, layout: &Layout) -> Vec<(HostBuffer, usize, Home)> {
    let (in_files, units) = (hardware.storage.frozen_in_files, layout.costs.units.len());
    let sized = |span| home(&span, in_files, units).map(|(name, at)| (name, span.bytes.len(), at));
    layout.homes().into_iter().filter_map(sized).collect()
}

pub(super) fn scratch_bytes(hardware: &Hardware, layout: &Layout) -> u64 {
    let homes = homes(hardware, layout).into_iter().filter(|(.., home)| *home == Home::Scratch);
    rpipe_offload::scratch_bytes(homes.map(|(_, bytes, _)| bytes))
}

/// The folder of the weights that rpipe quantises, if it keeps them.
pub(super) fn cache_folder<'a>(model: &Model, hardware: &'a Hardware) -> Option<&'a Path> {
    let storage = &hardware.storage;
    storage.offload_dir.as_deref().filter(|_| model.quantizes() && storage.frozen_in_files)
}

/// Their bytes, unless an earlier run has left them there.
pub(super) fn uncached_bytes(model: &Model, hardware: &Hardware) -> u64 {
    cache_folder(model, hardware).map_or(0, |folder| Cache::lacking_bytes(folder, model))
}

/// Where the offload manager is to keep a buffer, unless the checkpoint's files hold it.
fn home(span: &Span, frozen_in_files: bool, units: usize) -> Option<(HostBuffer, Home)> {
    let name = match span.buffer {
        Buffer::Device(..) => return None,
        Buffer::Disk(HostBuffer::Frozen { .. }) if frozen_in_files => return None,
        Buffer::Disk(name) => return Some((name, Home::Scratch)),
        Buffer::Host(name) => name,
    };
    let home = match name {
        HostBuffer::Staging { ring, .. } => match ring {
            Ring::Weights(worker)
            | Ring::Gradients(worker)
            | Ring::Spilled(worker)
            | Ring::Restored(worker) => Home::Near(worker),
            Ring::Sums | Ring::UpdateSums | Ring::UpdateWeights | Ring::UpdateState => {
                Home::Staging
            }
        },
        HostBuffer::Batch { .. } | HostBuffer::Transit { .. } | HostBuffer::Losses { .. } => {
            Home::Hot
        }
        // An embedding of its own never leaves the host.
        HostBuffer::Frozen { chunk } | HostBuffer::Trained { chunk, .. } if chunk.unit == units => {
            Home::Private
        }
        HostBuffer::Frozen { .. } | HostBuffer::Trained { .. } | HostBuffer::Kept { .. } => {
            Home::Shared
        }
        HostBuffer::Sum { .. } | HostBuffer::State { .. } => Home::Private,
    };
    Some((name, home))
}
