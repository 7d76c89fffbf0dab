//! The layout's buffers as the offload manager sees them: what to pin, and what is scratch.

use std::path::Path;

use rpipe_offload::Location;
use rpipe_schedules::{Buffer, HostSlot, Layout, Owner, Ring, Span};

use super::hardware::Hardware;
use crate::model::Model;
use crate::model::quantized_cache::QuantizedCache;

/// Each buffer that the manager keeps for the host, with its bytes and its location.
pub(super) fn locations(hardware: &Hardware, layout: &Layout) -> Vec<(HostSlot, usize, Location)> {
    let in_files = hardware.storage.frozen_in_files;
    let sized = |span| location(&span, in_files).map(|(name, at)| (name, span.bytes.len(), at));
    layout.locations().into_iter().filter_map(sized).collect()
}

pub(super) fn scratch_bytes(hardware: &Hardware, layout: &Layout) -> u64 {
    let locations = locations(hardware, layout)
        .into_iter()
        .filter(|(.., location)| *location == Location::Scratch);
    rpipe_offload::scratch_bytes(locations.map(|(_, bytes, _)| bytes))
}

/// The folder of the weights that rpipe quantises, if it keeps them.
pub(super) fn cache_folder<'a>(model: &Model, hardware: &'a Hardware) -> Option<&'a Path> {
    let storage = &hardware.storage;
    storage
        .offload_dir
        .as_deref()
        .filter(|_| model.copy_packing().is_some() && storage.frozen_in_files)
}

/// Their bytes, unless an earlier run has left them there.
pub(super) fn uncached_bytes(model: &Model, hardware: &Hardware) -> u64 {
    cache_folder(model, hardware).map_or(0, |folder| QuantizedCache::lacking_bytes(folder, model))
}

/// Where the offload manager is to keep a buffer, unless the checkpoint's files hold it.
fn location(span: &Span, frozen_in_files: bool) -> Option<(HostSlot, Location)> {
    let name = match span.buffer {
        Buffer::Device(..) => return None,
        Buffer::Disk(HostSlot::Frozen { .. }) if frozen_in_files => return None,
        Buffer::Disk(name) => return Some((name, Location::Scratch)),
        Buffer::Host(name) => name,
    };
    let location = match name {
        HostSlot::Staging { ring, .. } => match ring {
            Ring::Weights(worker)
            | Ring::Gradients(worker)
            | Ring::Spilled(worker)
            | Ring::Restored(worker) => Location::Near(worker),
            Ring::Sums | Ring::UpdateSums | Ring::UpdateWeights | Ring::UpdateState => {
                Location::Staging
            }
        },
        HostSlot::Batch { .. }
        | HostSlot::Transit { .. }
        | HostSlot::Losses { .. }
        | HostSlot::Logits { .. } => Location::Hot,
        // An embedding of its own never leaves the host.
        HostSlot::Frozen { chunk }
        | HostSlot::Trained { chunk, .. }
        | HostSlot::Reference { chunk }
            if chunk.owner == Owner::Embedding =>
        {
            Location::Private
        }
        HostSlot::Frozen { .. }
        | HostSlot::Trained { .. }
        | HostSlot::Reference { .. }
        | HostSlot::Kept { .. } => Location::Shared,
        HostSlot::Sum { .. } | HostSlot::State { .. } => Location::Private,
    };
    Some((name, location))
}
