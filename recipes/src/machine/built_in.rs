//! The built-in cards and hosts. `docs/machines.md` gives the source of every figure.

use std::ops::RangeInclusive;

use super::{GB, GIB, GpuProfile, MachineProfile, RESERVED_VRAM, TERA};

const COUNTS: RangeInclusive<usize> = 1..=8;

/// The share of a card's peak that a whole transformer pass sustains.
const SUSTAINED_SHARE: f64 = 0.85;
/// Both formats double the peak, which shortens only the sustained share of the time. Making 8-bit
/// factors adds a tenth of bf16's time.
const F16_SPEEDUP: f64 = 1.0 / (1.0 - SUSTAINED_SHARE / 2.0);
const FP8_SPEEDUP: f64 = 1.0 / (1.1 - SUSTAINED_SHARE / 2.0);
/// INT8's peak is four times bf16's. Of that, rpipe's own kernel is assumed to sustain this share.
/// Rounding its factors moves 3 bytes a value, which on an 8B model is a twentieth of bf16's time.
const INT8_SHARE: f64 = 0.7;
const INT8_SPEEDUP: f64 = 1.0 / (1.05 - SUSTAINED_SHARE + SUSTAINED_SHARE / (4.0 * INT8_SHARE));
/// The share of the DRAM bandwidth that an AdamW pass reaches.
pub(super) const OPTIMIZER_SHARE: f64 = 2.0 / 3.0;

/// Pinned copies over 16 lanes.
pub(super) const PCIE_4: f64 = 25.0 * GB;
const PCIE_5: f64 = 50.0 * GB;

pub(super) struct KnownGpu {
    model: &'static str,
    gib: u64,
    /// Dense bf16 with f32 accumulation, which GeForce cards run at half their f16 rate.
    peak_tflops: f64,
    memory_gb_per_second: f64,
    generation: GpuGeneration,
    lanes: u32,
}

struct GpuGeneration {
    capability: [i32; 2],
    x16_link: f64,
}

const AMPERE: GpuGeneration = GpuGeneration { capability: [8, 6], x16_link: PCIE_4 };
const ADA: GpuGeneration = GpuGeneration { capability: [8, 9], x16_link: PCIE_4 };
const BLACKWELL: GpuGeneration = GpuGeneration { capability: [12, 0], x16_link: PCIE_5 };

#[rustfmt::skip]
static CARDS: [KnownGpu; 14] = [
    KnownGpu { model: "3060", gib: 12, peak_tflops: 25.5, memory_gb_per_second: 360.0, generation: AMPERE, lanes: 16 },
    KnownGpu { model: "3090", gib: 24, peak_tflops: 71.0, memory_gb_per_second: 936.0, generation: AMPERE, lanes: 16 },
    KnownGpu { model: "4060 Ti", gib: 16, peak_tflops: 44.1, memory_gb_per_second: 288.0, generation: ADA, lanes: 8 },
    KnownGpu { model: "4060 Ti 8GB", gib: 8, peak_tflops: 44.1, memory_gb_per_second: 288.0, generation: ADA, lanes: 8 },
    KnownGpu { model: "4070", gib: 12, peak_tflops: 58.3, memory_gb_per_second: 504.0, generation: ADA, lanes: 16 },
    KnownGpu { model: "4070 Ti Super", gib: 16, peak_tflops: 88.2, memory_gb_per_second: 672.0, generation: ADA, lanes: 16 },
    KnownGpu { model: "4080", gib: 16, peak_tflops: 97.5, memory_gb_per_second: 717.0, generation: ADA, lanes: 16 },
    KnownGpu { model: "4090", gib: 24, peak_tflops: 165.2, memory_gb_per_second: 1008.0, generation: ADA, lanes: 16 },
    KnownGpu { model: "5060 Ti", gib: 16, peak_tflops: 47.4, memory_gb_per_second: 448.0, generation: BLACKWELL, lanes: 8 },
    KnownGpu { model: "5060 Ti 8GB", gib: 8, peak_tflops: 47.4, memory_gb_per_second: 448.0, generation: BLACKWELL, lanes: 8 },
    KnownGpu { model: "5070", gib: 12, peak_tflops: 61.7, memory_gb_per_second: 672.0, generation: BLACKWELL, lanes: 16 },
    KnownGpu { model: "5070 Ti", gib: 16, peak_tflops: 87.9, memory_gb_per_second: 896.0, generation: BLACKWELL, lanes: 16 },
    KnownGpu { model: "5080", gib: 16, peak_tflops: 112.6, memory_gb_per_second: 960.0, generation: BLACKWELL, lanes: 16 },
    KnownGpu { model: "5090", gib: 32, peak_tflops: 209.5, memory_gb_per_second: 1792.0, generation: BLACKWELL, lanes: 16 },
];

/// A built-in card's peak rates, which no real work reaches.
#[derive(Clone, Copy, Debug)]
pub struct Datasheet {
    /// Of its tensor cores, in bf16 with f32 accumulation.
    pub flops_per_second: f64,
    /// Of its own memory.
    pub memory_bytes_per_second: f64,
}

impl Datasheet {
    /// That of the card called `4090`.
    pub fn find(model: &str) -> Option<Self> {
        KnownGpu::find(model).map(|card| Self {
            flops_per_second: card.peak_tflops * TERA,
            memory_bytes_per_second: card.memory_gb_per_second * GB,
        })
    }
}

impl KnownGpu {
    /// By its name, with or without "RTX", and whatever its case and its spaces.
    pub fn find(model: &str) -> Option<&'static Self> {
        let model = compact(model);
        let model = model.trim_start_matches("rtx");
        let is_named = |card: &&Self| {
            let own = compact(card.model);
            own == model || format!("{own}{}gb", card.gib) == model
        };
        CARDS.iter().find(is_named)
    }

    /// This card in a machine that has `cards` in all.
    pub fn among(&self, cards: usize) -> GpuProfile {
        let GpuGeneration { capability, x16_link } = self.generation;
        GpuProfile {
            name: format!("RTX {}", self.model),
            vram: self.gib * GIB - RESERVED_VRAM,
            flops_per_second: self.peak_tflops * SUSTAINED_SHARE * TERA,
            f16_speedup: F16_SPEEDUP,
            fp8_speedup: FP8_SPEEDUP,
            int8_speedup: INT8_SPEEDUP,
            capability: Some(capability),
            link_bytes_per_second: link(x16_link, cards)
                .min(x16_link * f64::from(self.lanes) / 16.0),
        }
    }
}

/// The rate of one slot among `cards`. A desktop's 16 lanes are split between its two cards.
pub(super) fn link(x16: f64, cards: usize) -> f64 {
    if cards == 2 { x16 / 2.0 } else { x16 }
}

/// The usual host for these cards: a desktop for one or two, and a two-socket server for more.
pub(super) fn host(name: String, gpus: Vec<GpuProfile>) -> MachineProfile {
    let memory = if gpus.len() <= 2 { 60.0 * GB } else { 300.0 * GB };
    MachineProfile {
        name,
        gpus,
        ram: None,
        memory_bytes_per_second: memory,
        optimizer_bytes_per_second: memory * OPTIMIZER_SHARE,
        nvme_bytes: 4_000_000_000_000,
        nvme_read_bytes_per_second: 7.0 * GB,
        nvme_write_bytes_per_second: 1.9 * GB,
    }
}

/// The machine called `2x4090`, `4090` for one card, or `2x4090+3090` for a mixed set.
pub(super) fn machine(name: &str) -> Option<MachineProfile> {
    let mut cards = Vec::new();
    let mut parts = Vec::new();
    for part in name.split('+').map(compact) {
        let counted = part.split_once('x').filter(|(count, _)| *count != "rt");
        let (count, model) = counted.unwrap_or(("1", &part));
        let count = COUNTS.into_iter().find(|cards| cards.to_string() == count)?;
        let card = KnownGpu::find(model)?;
        cards.extend(std::iter::repeat_n(card, count));
        parts.push(format!("{count}x{}", compact(card.model)));
    }
    let gpus = cards.iter().map(|card| card.among(cards.len())).collect();
    COUNTS.contains(&cards.len()).then(|| host(parts.join("+"), gpus))
}

/// The names that `machine` knows, in words.
pub(super) fn names() -> String {
    format!(
        "{} to {} cards as in 2x4090 or 4090+3090, of {}",
        COUNTS.start(),
        COUNTS.end(),
        models()
    )
}

/// All built-in cards.
pub(super) fn models() -> String {
    CARDS.each_ref().map(|card| format!("\"{}\"", compact(card.model))).join(", ")
}

fn compact(name: &str) -> String {
    name.to_lowercase().replace([' ', '-', '_'], "")
}
