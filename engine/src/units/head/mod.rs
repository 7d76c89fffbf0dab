//! The final norm, the LM head and the loss, on loss tokens only. A large head is cut by vocabulary
//! into tiles, each a unit, so that it need never be on a worker whole.

mod final_norm;
mod tile;
mod weight;
mod whole;

use std::ops::Range;

use rpipe_offload::BLOCK;

use self::final_norm::FinalNorm;
use self::tile::HeadTile;
use self::whole::LmHead;
use super::build::Build;
use super::unit::Unit;

/// A head of up to this many weights stays whole, however small the layers are. No card is too small
/// for it, and whole it need not keep all of a micro-batch's logits.
const SMALL_HEAD: usize = 1 << 27;

pub(crate) fn units(build: &Build) -> Vec<Box<dyn Unit>> {
    let tiles = vocabulary_tiles(build);
    if tiles.len() == 1 {
        return vec![Box::new(LmHead::new(build))];
    }
    let mut units: Vec<Box<dyn Unit>> = vec![Box::new(FinalNorm::new(build))];
    for tokens in tiles {
        units.push(Box::new(HeadTile::new(build, tokens)));
    }
    units
}

/// About even, and no larger than an MLP. No budget has a say, as tiles settle the order of sums.
fn vocabulary_tiles(build: &Build) -> Vec<Range<usize>> {
    let arch = build.arch;
    // An adapter's A would belong to every tile, and an odd width would misalign the softmax's figures.
    let is_whole = build.lora_on(arch.names.head_module()).is_some() || arch.hidden % 2 == 1;
    let largest_mlp = arch.mlps().map(|mlp| 3 * mlp.inner * arch.hidden).max().unwrap_or(0);
    let count = match arch.head.tiles {
        _ if is_whole => 1,
        Some(count) => count,
        None => (arch.vocabulary * arch.hidden).div_ceil(largest_mlp.max(SMALL_HEAD)),
    };
    // With whole blocks in each, the optimizer's state lies in a checkpoint as a whole head's would.
    let grain = if arch.vocabulary > count * BLOCK {
        BLOCK
    } else {
        BLOCK >> arch.hidden.trailing_zeros().min(BLOCK.ilog2())
    };
    let size = arch.vocabulary.div_ceil(count).next_multiple_of(grain);
    // The last tile has all rows that an adapter trains.
    let trained = build.method.token_rows().into_iter().flat_map(|rows| &rows.ids);
    let last = trained.map(|id| *id as usize).fold(arch.vocabulary - 1, usize::min) / size * size;
    let tile = |first| first..if first == last { arch.vocabulary } else { first + size };
    (0..=last).step_by(size).map(tile).collect()
}
