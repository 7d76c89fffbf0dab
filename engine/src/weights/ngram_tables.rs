//! N-gram tables, which stay in the model's files. Only the rows that a text's hashes name are read.

use rpipe_devices::random;
use safetensors::Dtype;

use super::checkpoint::Checkpoint;
use super::encoding::StoredTensor;
use crate::arch::Architecture;
use crate::arch::names::weight_of;
use crate::arch::ngrams::{NgramHash, Ngrams};
use crate::error::Result;
use crate::tensors::Piece;

const CURE: &str = "check that config.json belongs to these weights, and that no shard is missing";

/// Those of a model's layers, in order. Most models have none.
#[derive(Default)]
pub(crate) struct NgramTables(Vec<NgramTable>);

struct NgramTable {
    shape: Ngrams,
    hash: NgramHash,
    shards: Vec<TableShard>,
}

struct TableShard {
    name: String,
    first_row: usize,
}

/// The prefix and the shape of each layer that has a table.
fn layers(arch: &Architecture) -> impl Iterator<Item = (String, Ngrams)> {
    let with_table = arch.layers.iter().enumerate().filter(|(_, layer)| layer.has_ngrams);
    with_table.filter_map(|(index, _)| Some((arch.names.layer(index), arch.ngrams?)))
}

impl NgramTables {
    /// Refuses files whose hashes could name a row that they lack.
    pub fn of_files(arch: &Architecture, files: &Checkpoint) -> Result<Self> {
        let each =
            layers(arch).map(|(prefix, shape)| NgramTable::of_files(arch, files, &prefix, shape));
        each.collect::<Result<_>>().map(Self)
    }

    /// With seeded hashes, for a model that has only a config.
    pub fn random(arch: &Architecture, seed: u64) -> Self {
        let table = |(prefix, shape): (String, Ngrams)| {
            let name = weight_of(&format!("{prefix}.{}", arch.names.ngrams.table));
            let key = random::named(seed, &name);
            let size = shape.rows_per_head as i64;
            let hash = NgramHash {
                multipliers: (0..shape.size as u64)
                    .map(|at| random::bits(key, at) as i64 | 1)
                    .collect(),
                sizes: vec![size; shape.heads()],
                offsets: (0..shape.heads() as i64).map(|head| head * size).collect(),
            };
            NgramTable { shape, hash, shards: vec![TableShard { name, first_row: 0 }] }
        };
        Self(layers(arch).map(table).collect())
    }

    pub fn first_hash(&self) -> Option<&NgramHash> {
        self.0.first().map(|table| &table.hash)
    }

    /// The tensors of all tables, in the order of their rows.
    pub fn shard_names(&self) -> Vec<&str> {
        self.0.iter().flat_map(|table| &table.shards).map(|shard| shard.name.as_str()).collect()
    }

    /// The rows of each token of each of `texts` from its `first` on, one after another.
    pub fn pieces<'a>(&self, texts: impl Iterator<Item = (&'a [u32], usize)>) -> Vec<Piece<'_>> {
        let mut pieces = Vec::new();
        let mut at = 0;
        for (text, position) in
            texts.flat_map(|(text, first)| (first..text.len()).map(move |at| (text, at)))
        {
            for NgramTable { shape, hash, shards } in &self.0 {
                let width = shape.row_width();
                for row in shape.rows(hash, &text[..position], text[position]) {
                    let shard = &shards[shards.partition_point(|it| it.first_row <= row) - 1];
                    let start = (row - shard.first_row) * width;
                    pieces.push(Piece::of(&shard.name, start..start + width, at));
                    at += width;
                }
            }
        }
        pieces
    }
}

impl NgramTable {
    fn of_files(
        arch: &Architecture,
        files: &Checkpoint,
        prefix: &str,
        shape: Ngrams,
    ) -> Result<Self> {
        let names = &arch.names.ngrams;
        let integers = |name: &str, count: usize| {
            let name = format!("{prefix}.{name}");
            let stored = files.tensors.get(&name);
            match stored.filter(|it| it.dtype == Dtype::I64 && it.shape == [count]) {
                Some(stored) => Ok(bytemuck::pod_collect_to_vec(files.mapped(stored))),
                None => {
                    Err(files.refusal(format!("lacks {name}, of {count} 64-bit integers"), CURE))
                }
            }
        };
        let hash = NgramHash {
            multipliers: integers(names.multipliers, shape.size)?,
            sizes: integers(names.sizes, shape.heads())?,
            offsets: integers(names.offsets, shape.heads())?,
        };

        let module = format!("{prefix}.{}", names.table);
        let whole = Some(weight_of(&module)).filter(|name| files.holds(name));
        let numbered = (0..).map(|number| weight_of(&format!("{module}.{}{number}", names.shard)));
        let stored_names = match whole {
            Some(name) => vec![name],
            None => numbered.take_while(|name| files.holds(name)).collect(),
        };
        let mut shards = Vec::new();
        let mut rows = 0;
        for name in stored_names {
            let StoredTensor { dtype, shape: found, .. } = &files.tensors[&name];
            let is_float = matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16);
            if !is_float || found.len() != 2 || found[1] != shape.row_width() {
                let problem = format!(
                    "holds {name} as {dtype:?} {found:?}, where rows of {} floats are needed",
                    shape.row_width()
                );
                return Err(files.refusal(problem, CURE));
            }
            shards.push(TableShard { name, first_row: rows });
            rows += found[0];
        }
        let fits = |(&size, &offset): (&i64, &i64)| {
            size > 0 && offset >= 0 && offset.saturating_add(size) <= rows as i64
        };
        if !hash.sizes.iter().zip(&hash.offsets).all(fits) {
            let problem = format!("holds {rows} rows of {module}, and its hashes name others");
            return Err(files.refusal(problem, CURE));
        }
        Ok(Self { shape, hash, shards })
    }
}
