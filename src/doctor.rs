//! What this machine has, and whether its GPUs give the CPU's results.

use std::fmt;
use std::path::{Path, PathBuf};

use rpipe_devices::check::{self, LinkSpeeds, OpCheck};
use rpipe_devices::cuda::{self, Cuda, Gpu, KernelReport, Libraries, LibraryReport};
use rpipe_devices::speed::{self, OpSpeed, Roofline};
use rpipe_devices::{Device, Error, Needs, Precision, cpu};
use rpipe_engine::human_bytes;
use rpipe_offload::DiskSpeeds;
use serde::Serialize;

use crate::error::Result;

/// What [`doctor`] looks at. Start from the default, and set what should differ.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DoctorOptions {
    /// The folder whose disk is timed, in place of the working folder.
    pub disk: Option<PathBuf>,
    /// Whether each GPU operation is also timed in each precision, beside its roofline.
    pub speed: bool,
    /// An architecture such as `sm_89`, for which every kernel is built instead. That needs no GPU.
    pub compile: Option<String>,
}

/// What [`doctor`] found.
///
/// Its `Display` is for people, and its wording may change.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    text: String,
    json: String,
    problem: Option<crate::Error>,
}

impl Diagnosis {
    fn of(report: &(impl Serialize + fmt::Display), problem: Option<Error>) -> Result<Self> {
        let json = serde_json::to_string_pretty(report)
            .map_err(|cause| crate::Error::failure(format!("cannot write the report: {cause}")))?;
        Ok(Self { text: report.to_string(), json, problem: problem.map(Into::into) })
    }

    /// Why a job would refuse these GPUs, if it would.
    pub fn problem(&self) -> Option<&crate::Error> {
        self.problem.as_ref()
    }

    /// What `rpipe doctor --json` prints.
    pub fn to_json(&self) -> String {
        self.json.clone()
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.text.trim_end())
    }
}

/// Finds the devices and the libraries, times the links and the disk, and checks each GPU's
/// operations against the CPU's.
pub fn doctor(options: &DoctorOptions) -> Result<Diagnosis> {
    if let Some(arch) = &options.compile {
        return Diagnosis::of(&Compiled { kernels: cuda::compile_report(arch)? }, None);
    }
    let speeds = if options.speed { Speeds::Timed } else { Speeds::Untimed };
    examine(options.disk.as_deref().unwrap_or(Path::new(".")), speeds)
}

#[derive(Serialize)]
struct Machine {
    cpu: Host,
    disk: Drive,
    libraries: Libraries,
    gpus: Vec<Card>,
}

#[derive(Serialize)]
struct Host {
    cores: usize,
    instructions: &'static str,
    free_ram_bytes: u64,
}

/// A folder that cannot be written is no reason to fail: a job may need no disk.
#[derive(Serialize)]
struct Drive {
    folder: String,
    #[serde(flatten)]
    speeds: Option<DiskSpeeds>,
    problem: Option<String>,
}

#[derive(Serialize)]
struct Card {
    #[serde(flatten)]
    gpu: Gpu,
    link: Option<LinkSpeeds>,
    /// While every other card copies too. There is none for a lone card.
    link_together: Option<LinkSpeeds>,
    /// In bf16.
    operations: Vec<OpCheck>,
    /// The opt-in ones.
    precisions: Vec<OptIn>,
    /// For each precision that it has, if they were asked for.
    speeds: Vec<Roofline>,
}

#[derive(Serialize)]
struct OptIn {
    precision: String,
    /// Why the card cannot train in it.
    problem: Option<String>,
    /// Whether that is a failed check, rather than something that it lacks.
    faulty: bool,
    operations: Vec<OpCheck>,
}

/// Whether each GPU's operations are timed as well as checked.
#[derive(Clone, Copy, PartialEq)]
enum Speeds {
    Timed,
    Untimed,
}

#[derive(Serialize)]
struct Compiled {
    kernels: Vec<KernelReport>,
}

fn examine(folder: &Path, speeds: Speeds) -> Result<Diagnosis> {
    let mut errors = Vec::new();
    let gpus = cuda::gpus().map_err(|error| errors.push(error)).unwrap_or_default();
    let mut gpus: Vec<_> = gpus
        .into_iter()
        .map(|gpu| Card {
            gpu,
            link: None,
            link_together: None,
            operations: Vec::new(),
            precisions: Vec::new(),
            speeds: Vec::new(),
        })
        .collect();
    errors.extend(
        gpus.iter_mut().filter(|card| card.gpu.usable).filter_map(|card| card.test(speeds).err()),
    );
    errors.extend(time_links_together(&mut gpus).err());
    let cpu = Host {
        cores: cpu::cores().get(),
        instructions: cpu::instruction_set(),
        free_ram_bytes: rpipe_devices::available_memory()?,
    };
    let speeds = rpipe_offload::measure(folder);
    let problem = speeds.as_ref().err().map(Error::to_string);
    let disk = Drive { folder: folder.display().to_string(), speeds: speeds.ok(), problem };
    let machine = Machine { cpu, disk, libraries: cuda::libraries(), gpus };
    Diagnosis::of(&machine, errors.into_iter().next())
}

fn time_links_together(cards: &mut [Card]) -> std::result::Result<(), Error> {
    let cards: Vec<_> = cards.iter_mut().filter(|card| card.link.is_some()).collect();
    if cards.len() < 2 {
        return Ok(());
    }
    let opened = cards.iter().map(|card| Cuda::open(card.gpu.ordinal));
    let opened = opened.collect::<std::result::Result<Vec<_>, _>>()?;
    let devices: Vec<_> = opened.iter().map(|device| device as &dyn Device).collect();
    for (card, speeds) in cards.into_iter().zip(check::link_speeds_together(&devices)?) {
        card.link_together = Some(speeds);
    }
    Ok(())
}

impl Card {
    fn test(&mut self, speeds: Speeds) -> std::result::Result<(), Error> {
        let device = Cuda::open(self.gpu.ordinal)?;
        self.operations = check::operations(&device, Precision::Bf16)?;
        self.link = Some(check::link_speeds(&device)?);
        device.judge(Precision::Bf16, &self.operations)?;
        self.time(Precision::Bf16, speeds)?;
        // A fault in one of these leaves the card as usable as it was.
        for precision in [Precision::F16, Precision::Fp8] {
            let mut operations = Vec::new();
            let supported = device.supports(&Needs { precision, head_dim: 128 });
            let tested = supported.clone().and_then(|()| {
                operations = check::operations(&device, precision)?;
                device.judge(precision, &operations)?;
                self.time(precision, speeds)
            });
            let (faulty, problem) =
                (supported.is_ok() && tested.is_err(), tested.err().map(|it| it.to_string()));
            self.precisions.push(OptIn {
                precision: precision.to_string(),
                problem,
                faulty,
                operations,
            });
        }
        Ok(())
    }

    fn time(&mut self, precision: Precision, speeds: Speeds) -> std::result::Result<(), Error> {
        if speeds == Speeds::Timed {
            self.speeds.push(speed::roofline(&Cuda::open(self.gpu.ordinal)?, precision)?);
        }
        Ok(())
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Host { cores, instructions, free_ram_bytes } = self.cpu;
        writeln!(
            f,
            "cpu     {cores} cores, {instructions}, {} of RAM free",
            human_bytes(free_ram_bytes)
        )?;
        self.disk.fmt(f)?;
        let Libraries { driver, cublas, nvrtc } = &self.libraries;
        // Without a driver the other two are of no use, and their absence is no news.
        let shown = if driver.found { 3 } else { 1 };
        for (name, library) in &[("driver", driver), ("cuBLAS", cublas), ("NVRTC", nvrtc)][..shown]
        {
            let LibraryReport { version, path, problem, help, .. } = library;
            let path = path.as_ref().map(|path| path.display().to_string());
            let parts = [version, &path, problem].into_iter().flatten().map(String::as_str);
            writeln!(f, "{name:<7} {}", parts.collect::<Vec<_>>().join(", "))?;
            help.iter().try_for_each(|help| writeln!(f, "        help: {help}"))?;
        }
        self.gpus.iter().try_for_each(|card| card.fmt(f))?;
        let broken = driver.found && driver.problem.is_some();
        if broken || self.gpus.iter().any(|card| card.gpu.usable) {
            return Ok(());
        }
        writeln!(f, "There is no usable GPU, so training will run on the CPU.")
    }
}

impl fmt::Display for Drive {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(speeds) = &self.speeds else {
            return writeln!(f, "disk    not timed: {}", self.problem.as_deref().unwrap_or(""));
        };
        let [read, write] = [speeds.read_bytes_per_second, speeds.write_bytes_per_second];
        writeln!(
            f,
            "disk    {:.1} GB/s read, {:.1} GB/s written in {}, {} io_uring, {} direct I/O",
            read / 1e9,
            write / 1e9,
            self.folder,
            if speeds.io_uring { "with" } else { "without" },
            if speeds.direct_io { "with" } else { "without" },
        )
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Gpu { ordinal, name, capability, memory_bytes, numa_node, usable, .. } = &self.gpu;
        let (memory, note) =
            (human_bytes(*memory_bytes), if *usable { "" } else { ", too old to use" });
        let node = numa_node.map(|node| format!(", NUMA node {node}")).unwrap_or_default();
        writeln!(f, "cuda:{ordinal:<2} {name}, {}, {memory}{node}{note}", capability.arch())?;
        for (label, link) in [("link", self.link), ("link, all cards at once", self.link_together)]
        {
            let Some(link) = link else { continue };
            let [up, down] =
                [link.upload_bytes_per_second, link.download_bytes_per_second].map(|it| it / 1e9);
            let note = if link.pinned { "" } else { " (the driver refused to pin memory)" };
            writeln!(f, "        {label}: {up:.1} GB/s up, {down:.1} GB/s down{note}")?;
        }
        self.operations.iter().try_for_each(|check| show_check(f, check))?;
        for OptIn { precision, problem, faulty, operations } in &self.precisions {
            let right = format!("all {} operations are right", operations.len());
            let verdict = if *faulty { "WRONG " } else { "" };
            writeln!(f, "        {verdict}in {precision}: {}", problem.as_ref().unwrap_or(&right))?;
        }
        self.speeds.iter().try_for_each(|roofline| show_speeds(f, roofline))
    }
}

fn show_check(f: &mut fmt::Formatter, check: &OpCheck) -> fmt::Result {
    let (OpCheck { name, error, limit }, verdict) =
        (check, if check.passed() { "ok" } else { "WRONG" });
    writeln!(f, "        {verdict:<5} {name:<24} error {error:.1e}, limit {limit:.1e}")
}

fn show_speeds(f: &mut fmt::Formatter, roofline: &Roofline) -> fmt::Result {
    let Roofline { precision, tokens, row_length, hidden, .. } = roofline;
    let (matrix, memory) =
        (roofline.matrix_flops_per_second / 1e12, roofline.memory_bytes_per_second / 1e9);
    writeln!(
        f,
        "        speed in {precision}: {matrix:.1} TFLOP/s, memory {memory:.0} GB/s; {tokens} tokens in rows of {row_length}, {hidden} wide"
    )?;
    roofline.operations.iter().try_for_each(|OpSpeed { name, seconds, share, bound }| {
        writeln!(
            f,
            "          {name:<26} {:>8.3} ms, {:>3.0}% of its roofline ({bound})",
            1e3 * seconds,
            100.0 * share
        )
    })
}

impl fmt::Display for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{:<24} registers  spilled bytes", "kernel")?;
        self.kernels.iter().try_for_each(|KernelReport { name, registers, spill_bytes }| {
            writeln!(f, "{name:<24} {registers:>9}  {spill_bytes:>13}")
        })
    }
}
