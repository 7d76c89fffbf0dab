//! Machine files. What one leaves out comes from the built-in machine with as many cards.

use std::path::Path;

use super::built_in::{self, KnownGpu, OPTIMIZER_SHARE, PCIE_4, models};
use super::{GB, GIB, GpuProfile, MachineProfile, RESERVED_VRAM, TERA};
use crate::toml_file::{Lookup, Section, Setting};
use crate::{ByteSize, Result};

const MOST_GPUS: usize = 64;

#[rustfmt::skip]
const KEYS: &[&str] = &[
    "gpus", "gpus.card", "gpus.count", "gpus.name", "gpus.vram", "gpus.tflops",
    "gpus.link_gb_per_second",
    "host", "host.ram", "host.memory_gb_per_second", "host.optimizer_gb_per_second",
    "nvme", "nvme.size", "nvme.read_gb_per_second", "nvme.write_gb_per_second",
];

/// `help` is the cure for a file that cannot be opened.
pub(super) fn read(path: &Path, help: &str) -> Result<MachineProfile> {
    let file = Section::read(path, help)?;
    file.refuse_unknown(KEYS)?;
    let usual = built_in::host(path.display().to_string(), gpus(&file)?);
    let host = file.table("host")?;
    let nvme = file.table("nvme")?;
    let bytes = |setting: &Setting| setting.byte_size().map(|size| size.0);

    let memory = host.or("memory_gb_per_second", usual.memory_bytes_per_second, bandwidth)?;
    let optimizer = host.or("optimizer_gb_per_second", memory * OPTIMIZER_SHARE, |s| {
        let rate = bandwidth(s)?;
        if rate > memory {
            let fault = format!("is above the memory's {} GB/s", memory / GB);
            return Err(s.error(&fault, "lower it, or set host.memory_gb_per_second higher"));
        }
        Ok(rate)
    })?;
    let read = nvme.or("read_gb_per_second", usual.nvme_read_bytes_per_second, bandwidth)?;
    let write = nvme.or("write_gb_per_second", usual.nvme_write_bytes_per_second, bandwidth)?;
    Ok(MachineProfile {
        ram: host.optional("ram", bytes)?,
        memory_bytes_per_second: memory,
        optimizer_bytes_per_second: optimizer,
        nvme_bytes: nvme.or("size", usual.nvme_bytes, bytes)?,
        nvme_read_bytes_per_second: read,
        nvme_write_bytes_per_second: write,
        ..usual
    })
}

fn gpus(file: &Section) -> Result<Vec<GpuProfile>> {
    // One section for each card. They are counted first, as the default link depends on it.
    let mut cards = Vec::new();
    for section in file.tables("gpus")? {
        let count = section.or("count", 1, |s| s.whole(1..=MOST_GPUS as i64))?;
        cards.extend(std::iter::repeat_n(section, count));
        if cards.len() > MOST_GPUS {
            let problem = format!("these [[gpus]] bring the cards to {}", cards.len());
            return Err(section.error(problem, format!("describe {MOST_GPUS} cards at most")));
        }
    }
    if cards.is_empty() {
        return Err(file.missing("[[gpus]]", "add the lines [[gpus]] and card = \"4090\""));
    }
    cards.iter().map(|section| gpu(section, cards.len())).collect()
}

fn gpu(section: &Section, cards: usize) -> Result<GpuProfile> {
    let usual = match section.optional("card", card)? {
        Some(card) => card.among(cards),
        None => {
            let help = format!("set both vram and tflops, or set card to one of {}", models());
            GpuProfile {
                name: "GPU".into(),
                vram: vram(section.required("vram", &help)?)?,
                flops_per_second: flops(section.required("tflops", &help)?)?,
                f16_speedup: 1.0,
                fp8_speedup: 1.0,
                int8_speedup: 1.0,
                capability: None,
                link_bytes_per_second: built_in::link(PCIE_4, cards),
            }
        }
    };
    let link = section.or("link_gb_per_second", usual.link_bytes_per_second, bandwidth)?;
    Ok(GpuProfile {
        name: section.or("name", usual.name, Setting::text)?,
        vram: section.or("vram", usual.vram, vram)?,
        flops_per_second: section.or("tflops", usual.flops_per_second, flops)?,
        link_bytes_per_second: link,
        ..usual
    })
}

fn card(setting: &Setting) -> Result<&'static KnownGpu> {
    // With or without its quotes, 4090 can mean only one thing.
    let model = setting.value.as_str().map_or_else(|| setting.value.to_string(), String::from);
    KnownGpu::find(&model).ok_or_else(|| {
        let help = format!("set it to one of {}; or remove it and set vram and tflops", models());
        setting.error("is not a built-in card", help)
    })
}

/// What a job can use of a card of this size.
fn vram(setting: &Setting) -> Result<u64> {
    const MOST: u64 = 4096 * GIB;
    match setting.byte_size()?.0 {
        size if size > RESERVED_VRAM && size <= MOST => Ok(size - RESERVED_VRAM),
        _ => Err(setting.expected(&format!(
            "the card's whole size, above the {} that the context and libraries take, up to {}",
            ByteSize(RESERVED_VRAM),
            ByteSize(MOST)
        ))),
    }
}

fn flops(setting: &Setting) -> Result<f64> {
    Ok(rate(setting, "TFLOP/s")? * TERA)
}

fn bandwidth(setting: &Setting) -> Result<f64> {
    Ok(rate(setting, "GB/s")? * GB)
}

/// The range is wider than any hardware, and still catches a rate in bytes or in FLOPs.
fn rate(setting: &Setting, unit: &str) -> Result<f64> {
    setting.number(&format!("a number of {unit} from 0.001 to 100000"), |x| {
        (0.001..=100_000.0).contains(&x)
    })
}
