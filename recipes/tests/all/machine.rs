//! Built-in machines and machine files.

use rpipe_recipes::{GpuProfile, MachineProfile, Result};

use crate::fixture::{Job, damaged, refused};

const GIB: u64 = 1 << 30;

const FULL: &str = r#"[[gpus]]
card = "4090"
count = 2
link_gb_per_second = 6

[[gpus]]
name = "A4000"
vram = "16GiB"
tflops = 50.5

[host]
ram = "96GiB"
memory_gb_per_second = 70
optimizer_gb_per_second = 40

[nvme]
size = "2TB"
read_gb_per_second = 3
write_gb_per_second = 0.5
"#;

fn built_in(name: &str) -> MachineProfile {
    MachineProfile::find(name).unwrap()
}

/// The file has a built-in name, which its folder keeps from being taken for one.
fn load(text: impl AsRef<[u8]>) -> Result<MachineProfile> {
    let job = Job::bare();
    job.write("1x4090", text);
    MachineProfile::find(job.path("1x4090").to_str().unwrap())
}

#[test]
fn built_in_machines_have_the_documented_figures() {
    let cards = [
        ("3060", 11, 22.0, 25e9),
        ("3090", 23, 60.0, 25e9),
        ("4090", 23, 140.0, 25e9),
        ("5090", 31, 178.0, 50e9),
    ];
    for (card, gib, tflops, link) in cards {
        for count in 1..=8 {
            let machine = built_in(&format!("{count}x{card}"));
            let gpu = &machine.gpus[0];
            assert_eq!(machine.gpus, vec![gpu.clone(); count]);
            assert_eq!((gpu.vram, (gpu.flops_per_second / 1e12).round()), (gib * GIB, tflops));
            assert_eq!(gpu.link_bytes_per_second, if count == 2 { link / 2.0 } else { link });
            let host = [machine.memory_bytes_per_second, machine.optimizer_bytes_per_second];
            assert_eq!(host, if count <= 2 { [60e9, 40e9] } else { [300e9, 200e9] });
            assert_eq!((machine.ram, machine.nvme_bytes), (None, 4_000_000_000_000));
        }
    }
}

#[test]
fn other_names_are_paths() {
    assert_eq!(built_in("4090"), built_in("1x4090"));
    assert_eq!(built_in("8X5090").name, "8x5090");
    for name in ["0x4090", "9x4090", "+1x4090", "x4090", "2x2080", "./1x4090", ""] {
        refused(MachineProfile::find(name), "neither", r#""3060", "3090", "4060ti""#);
    }
    let job = Job::bare();
    refused(MachineProfile::find(job.path("model").to_str().unwrap()), "cannot read", "2x4090");
}

#[test]
fn ram_is_assumed_from_the_cards_unless_it_is_given() {
    let gib =
        ["4090", "4x5090", "8x3090", "3060", "8x3060"].map(|name| built_in(name).assumed_ram());
    assert_eq!(gib, [128, 512, 768, 64, 512].map(|gib| gib * GIB));
    assert_eq!(load(FULL).unwrap().assumed_ram(), 96 * GIB);
}

#[test]
fn every_key_is_read() {
    let machine = load(FULL).unwrap();
    let first = GpuProfile { link_bytes_per_second: 6e9, ..built_in("4090").gpus.remove(0) };
    let last = GpuProfile {
        f16_speedup: 1.0,
        fp8_speedup: 1.0,
        int8_speedup: 1.0,
        capability: None,
        name: "A4000".into(),
        vram: 15 * GIB,
        flops_per_second: 50.5e12,
        link_bytes_per_second: 25e9,
    };
    let expected = MachineProfile {
        name: machine.name.clone(),
        gpus: vec![first.clone(), first, last],
        ram: Some(96 * GIB),
        memory_bytes_per_second: 70e9,
        optimizer_bytes_per_second: 40e9,
        nvme_bytes: 2_000_000_000_000,
        nvme_read_bytes_per_second: 3e9,
        nvme_write_bytes_per_second: 0.5e9,
    };
    assert_eq!(machine, expected);
}

#[test]
fn what_a_file_leaves_out_is_built_in() {
    for count in 1..=3 {
        let expected = built_in(&format!("{count}x3090"));
        let machine = load("[[gpus]]\ncard = 3090\n".repeat(count)).unwrap();
        assert_eq!(MachineProfile { name: expected.name.clone(), ..machine }, expected);
    }
    let text = "[[gpus]]\ncard = \"4090\"\nvram = \"48GiB\"\n[host]\nmemory_gb_per_second = 30";
    let machine = load(text).unwrap();
    assert_eq!((machine.gpus[0].vram, machine.optimizer_bytes_per_second), (47 * GIB, 20e9));
}

#[test]
fn a_bad_line_is_named_with_its_cure() {
    let cases = [
        ("count = two", "3: not valid TOML", "key = value"),
        ("count = 0", "3: gpus.count = 0", "1 to 64"),
        ("count = 64\n[[gpus]]\ncard = \"3060\"", "4: these [[gpus]] bring the cards to 65", "64"),
        ("vram = \"1GiB\"", "3: gpus.vram = ", "above the 1GiB"),
        ("vram = \"24TB\"", "3: gpus.vram = ", "up to 4TiB"),
        ("vram = 24", "3: gpus.vram: \"24\" is not a size", "unit"),
        ("tflops = 0", "3: gpus.tflops = 0", "TFLOP/s"),
        ("tflops = nan", "3: gpus.tflops = nan", "TFLOP/s"),
        ("name = 1", "3: gpus.name = 1", "quotes"),
        ("link_gb_per_second = 25e9", "3: gpus.link_gb_per_second", "GB/s"),
        ("link = 6", "3: unknown key gpus.link", "did you mean link_gb_per_second?"),
        ("ram = \"64GiB\"", "3: unknown key gpus.ram", "in the section host"),
        ("[[gpus]]\ncard = \"2080\"", "4: gpus.card = \"2080\" is not a built-in", "\"4090\""),
        ("[[gpus]]\ntflops = 9", "3: gpus.vram is missing", "set card"),
        ("[[gpus]]\nvram = \"8GiB\"", "3: gpus.tflops is missing", "set card"),
        ("[hosts]", "3: unknown key hosts", "did you mean host?"),
        ("[host]\nram = \"0GiB\"", "4: host.ram", "positive"),
        ("[host]\noptimizer_gb_per_second = 61", "4: host.optimizer", "memory_gb_per_second"),
        ("[nvme]\nread_gb_per_second = -7", "4: nvme.read_gb_per_second = -7", "GB/s"),
    ];
    for (lines, problem, help) in cases {
        let text = format!("[[gpus]]\ncard = \"4090\"\n{lines}");
        refused(load(text), &format!("1x4090:{problem}"), help);
    }
    for text in ["", "gpus = []"] {
        refused(load(text), "1x4090:1: [[gpus]] is missing", "card");
    }
    for text in ["[gpus]\ncard = \"4090\"", "gpus = 2", "gpus = [\"4090\"]"] {
        refused(load(text), "1x4090:1: gpus = ", "double brackets");
    }
}

#[test]
fn a_damaged_file_loads_or_is_named() {
    for error in damaged(FULL, 300).filter_map(|text| load(text).err()) {
        assert!(error.problem.contains("1x4090") && !error.help.is_empty(), "{error:?}");
    }
}
