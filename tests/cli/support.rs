//! A scratch copy of a reference case, and ways to run it and to read what comes out.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Output, Stdio};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

pub const WEIGHTS: &str = "adapter/adapter_model.safetensors";

/// Shapes and values by name.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f64>)>;

pub struct Case {
    _scratch: tempfile::TempDir,
    folder: PathBuf,
    head_tiles: Option<usize>,
}

pub fn copy(from: &Path, to: &Path) {
    if from.is_file() {
        fs::copy(from, to).unwrap();
        return;
    }
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        copy(&entry.path(), &to.join(entry.file_name()));
    }
}

impl Case {
    /// `name` is a folder in `tests/reference`.
    pub fn new(name: &str) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let reference = Path::new("tests/reference");
        for entry in [name, "rows.jsonl"] {
            copy(&reference.join(entry), &scratch.path().join(entry));
        }
        Self { folder: scratch.path().join(name), _scratch: scratch, head_tiles: None }
    }

    /// The same, with its small LM head cut into about so many tiles.
    pub fn with_head_tiles(self, count: usize) -> Self {
        Self { head_tiles: Some(count), ..self }
    }

    /// The same, with the recipe that trains every weight.
    pub fn full(name: &str) -> Self {
        let case = Self::new(name);
        case.write("recipe.toml", case.read("full.toml"));
        case
    }

    /// One of the jobs that TRL has trained, by its name in `tests/reference/objectives`.
    pub fn of_objective(job: &str) -> Self {
        let case = Self::new("objectives");
        case.write("recipe.toml", case.read(&format!("{job}.toml")));
        case
    }

    /// What is in the folder that [`NVME`] names.
    pub fn scratch_files(&self) -> Vec<PathBuf> {
        fs::read_dir(self.path("scratch")).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.join(relative)
    }

    pub fn read(&self, relative: &str) -> Vec<u8> {
        fs::read(self.path(relative)).unwrap()
    }

    pub fn write(&self, relative: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        fs::write(self.path(relative), contents).unwrap();
    }

    pub fn edit_json(&self, relative: &str, edit: impl FnOnce(&mut Value)) {
        let mut json = serde_json::from_slice(&self.read(relative)).unwrap();
        edit(&mut json);
        self.write(relative, json.to_string());
    }

    /// Makes the recipe start a new adapter, rather than continue the recorded one.
    pub fn start_afresh(&self) {
        self.write("recipe.toml", self.text("recipe.toml").replace("from = \"start\"", ""));
    }

    /// `rpipe`, in the case's folder and with no network.
    pub fn rpipe(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rpipe"));
        command.current_dir(&self.folder).env("HF_HUB_OFFLINE", "1").args(arguments);
        command.env("RPIPE_CALIBRATION", "off");
        command.envs(self.head_tiles.map(|count| ("RPIPE_HEAD_TILES", count.to_string())));
        command
    }

    /// `rpipe finetune` on the CPU into the folder `run`, unless `settings` say otherwise.
    pub fn finetune(&self, settings: &[&str]) -> Command {
        let mut command = self.rpipe(&["finetune", "recipe.toml"]);
        for setting in ["output.dir=run", "hardware.devices=[\"cpu\"]"].iter().chain(settings) {
            command.args(["--set", setting]);
        }
        command
    }

    /// The same with `--resume`.
    pub fn resume(&self, settings: &[&str]) -> Command {
        let mut command = self.finetune(settings);
        command.arg("--resume");
        command
    }

    /// The names in a folder, in order.
    pub fn names(&self, relative: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(relative)).into_iter().flatten();
        let mut names =
            Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }

    /// Makes the finished run in `run` one that was killed just before its last checkpoint.
    pub fn unfinish(&self) {
        let steps = self.lines_with("loss", "run/metrics.jsonl").len();
        let _ = fs::remove_dir_all(self.path(&format!("run/checkpoints/step-{steps}")));
        let results =
            ["run/adapter", "run/model"].map(|result| fs::remove_dir_all(self.path(result)));
        assert!(results.iter().any(Result::is_ok));
    }

    /// Expects one worker that holds the model to save what three do, with the least memory and all state
    /// on disk, straight and after a resume. Gives what those printed.
    pub fn assert_streaming_changes_nothing(&self, settings: &[&str]) -> String {
        exits(0, &mut self.finetune(&[settings, &["output.dir=alone"]].concat()));
        let three = [r#"hardware.devices=["cpu","cpu","cpu"]"#, "output.save_every=5"];
        let within = |vram| [settings, &NVME, &three, &[vram]].concat();
        let vram = smallest_budget(&mut self.finetune(&within(TOO_SMALL)));
        let stderr = exits(0, &mut self.finetune(&within(&vram)));
        self.assert_same_run("alone");
        self.unfinish();
        assert!(!exits(0, &mut self.resume(&within(&vram))).contains("step 5/8"));
        self.assert_same_run("alone");
        stderr
    }

    /// Gives each tensor of a safetensors file to `edit`, which may change, add and remove any.
    pub fn edit_stored(&self, relative: &str, edit: impl FnOnce(&mut BTreeMap<String, RawTensor>)) {
        let bytes = self.read(relative);
        let stored = |(name, view): (String, TensorView)| {
            (
                name,
                RawTensor {
                    dtype: view.dtype(),
                    shape: view.shape().into(),
                    bytes: view.data().into(),
                },
            )
        };
        let mut all =
            SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(stored).collect();
        edit(&mut all);
        let views = all.iter().map(|(name, it)| {
            (name, TensorView::new(it.dtype, it.shape.clone(), &it.bytes).unwrap())
        });
        self.write(relative, safetensors::serialize(views, None).unwrap());
    }

    /// Expects `run` to have the weights of the run in `expected`, and its metrics but for the times.
    pub fn assert_same_run(&self, expected: &str) {
        let [found, expected] = ["run", expected].map(|run| {
            let weights = [WEIGHTS, "model/model.safetensors"].map(|it| format!("{run}/{it}"));
            let mut lines = self.lines(&format!("{run}/metrics.jsonl"));
            lines.iter_mut().for_each(|it| {
                it.as_object_mut()
                    .unwrap()
                    .retain(|key, _| !key.ends_with("seconds") && key != "matrix_share")
            });
            (weights.iter().find_map(|file| fs::read(self.path(file)).ok()).unwrap(), lines)
        });
        assert_eq!(found.1, expected.1);
        assert!(found.0 == expected.0, "the weights differ");
    }

    pub fn lines(&self, relative: &str) -> Vec<Value> {
        self.text(relative).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn lines_with(&self, key: &str, relative: &str) -> Vec<Value> {
        self.lines(relative).into_iter().filter(|line| line.get(key).is_some()).collect()
    }

    pub fn text(&self, relative: &str) -> String {
        String::from_utf8(self.read(relative)).unwrap()
    }

    /// A safetensors file.
    pub fn tensors(&self, relative: &str) -> Tensors {
        let bytes = self.read(relative);
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        let values = |view: &TensorView| floats(view).into_iter().map(f64::from).collect();
        tensors.map(|(name, view)| (name, (view.shape().to_vec(), values(&view)))).collect()
    }

    /// Compares the steps' figures of the run in `run` with other metrics.
    pub fn assert_metrics_follow(&self, run: &str, metrics: &str, limits: Limits) {
        let [found, expected] =
            [&*format!("{run}/metrics.jsonl"), metrics].map(|file| self.lines_with("loss", file));
        assert_eq!((found.len(), expected.len()), (8, 8));
        let keys = [("loss", limits.loss), ("grad_norm", limits.norm), ("learning_rate", 1e-9)];
        for ((found, expected), (key, limit)) in
            found.iter().zip(&expected).flat_map(|l| keys.map(|k| (l, k)))
        {
            let value = found[key].as_f64().unwrap();
            let wanted = expected[key].as_f64().unwrap();
            assert!(
                (value - wanted).abs() <= limit * wanted,
                "{key} should be {wanted} in {found}"
            );
        }
    }

    /// Compares the run in `run` with other metrics and another adapter from the same start.
    pub fn assert_follows(&self, run: &str, metrics: &str, weights: &str, limits: Limits) {
        self.assert_metrics_follow(run, metrics, limits);
        let start = self.tensors("start/adapter_model.safetensors");
        let found = self.tensors(&format!("{run}/{WEIGHTS}"));
        let expected = self.tensors(weights);
        assert_updates_follow(&start, &found, &expected, limits);
    }
}

/// A tensor as its file has it.
#[derive(Clone)]
pub struct RawTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// The values of a tensor of any float type, or of a hash's integers.
pub fn floats(view: &TensorView) -> Vec<f32> {
    let halves = view.data().as_chunks().0.iter().map(|half| u32::from(u16::from_le_bytes(*half)));
    // A finite f16's fields, moved to an f32's places, lack only the difference of the two biases.
    let f16 =
        |bits: u32| f32::from_bits((bits >> 15 << 31) | (bits & 0x7fff) << 13) * 2f32.powi(112);
    match view.dtype() {
        Dtype::F32 => view.data().as_chunks().0.iter().map(|w| f32::from_le_bytes(*w)).collect(),
        Dtype::BF16 => halves.map(|bits| f32::from_bits(bits << 16)).collect(),
        Dtype::F16 => halves.map(f16).collect(),
        Dtype::I64 => {
            view.data().as_chunks().0.iter().map(|word| i64::from_le_bytes(*word) as f32).collect()
        }
        other => panic!("{other} is not a float type"),
    }
}

/// Expects every tensor to have moved from `start` as it did in `expected`.
pub fn assert_updates_follow(start: &Tensors, found: &Tensors, expected: &Tensors, limits: Limits) {
    assert!(found.keys().eq(expected.keys()));
    let distance = |a: &[f64], b: &[f64]| -> f64 {
        a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
    };
    for (name, (shape, values)) in expected {
        assert_eq!(*shape, found[name].0, "{name}");
        // Each of a fused tensor's experts is held to the limit by itself.
        let each = values.len() / if shape.len() == 3 { shape[0] } else { 1 };
        for at in (0..values.len()).step_by(each) {
            let [found, start, values] =
                [&found[name].1, &start[name].1, values].map(|all| &all[at..at + each]);
            let error = distance(found, values) / distance(start, values);
            assert!(
                found == values || error <= limits.update,
                "the update of {name} from {at} is off by {error}"
            );
        }
    }
}

/// The largest relative errors allowed.
#[derive(Clone, Copy)]
pub struct Limits {
    pub loss: f64,
    pub norm: f64,
    pub update: f64,
}

pub const F32: Limits = Limits { loss: 1e-4, norm: 1e-3, update: 1e-2 };

/// bf16 rounds each value by up to 2⁻⁹. Adam's first steps follow only the gradient's sign, so an
/// element whose gradient is near zero can move the wrong way by a whole step.
pub const BF16: Limits = Limits { loss: 4e-3, norm: 4e-2, update: 0.08 };

/// A shell's `script`, in which `"$@"` is `command`.
pub fn in_shell(script: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", script, "sh"]).arg(command.get_program());
    shell.args(command.get_args()).current_dir(command.get_current_dir().unwrap());
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

fn stderr_of(output: &Output, status: i32) -> String {
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    assert!(!stderr.contains("panicked"), "{stderr}");
    stderr
}

/// Starts `command`, and reads its stderr up to a line with this `start`, or to its end.
pub fn start_until(start: &str, command: &mut Command) -> (Child, Lines<BufReader<ChildStderr>>) {
    let mut child = command.stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    lines.find(|line| line.as_ref().unwrap().starts_with(start));
    (child, lines)
}

/// More lines on stderr than a pipe holds, so the run cannot end before they are read.
pub const LONG: [&str; 3] = ["train.steps=2000", "train.batch_size=1", "data.max_length=4"];

/// Runs `command`, expects `status`, and returns its stderr.
pub fn exits(status: i32, command: &mut Command) -> String {
    stderr_of(&command.output().unwrap(), status)
}

/// Runs `command`, expects it to succeed, and returns its stdout.
pub fn answers(command: &mut Command) -> String {
    let output = command.output().unwrap();
    stderr_of(&output, 0);
    String::from_utf8(output.stdout).unwrap()
}

/// Expects status 2, and an error with this cause and this cure.
pub fn assert_refused(command: &mut Command, cause: &str, cure: &str) {
    let stderr = exits(2, command);
    let error = stderr.split_once("error: ").and_then(|(_, error)| error.split_once("\n  help: "));
    let fits = error.is_some_and(|(problem, help)| problem.contains(cause) && help.contains(cure));
    assert!(fits, "expected {cause:?} and {cure:?} in:\n{stderr}");
}

/// Evaluates on the training rows.
pub const EVAL: &str = "data.eval=../rows.jsonl";

/// Keeps all state on disk.
pub const NVME: [&str; 2] = ["hardware.offload_dir=scratch", "hardware.placement=nvme"];

pub const TOO_SMALL: &str = "hardware.vram=64KiB";

/// Runs a command with the setting [`TOO_SMALL`], and returns the setting that its help advises.
pub fn smallest_budget(command: &mut Command) -> String {
    format!("hardware.vram={}", exits(2, command).split('"').nth(1).unwrap())
}

/// The forward and the backward stages together, in the plan that a run printed.
pub fn stages(stderr: &str) -> usize {
    let Some((_, counts)) = stderr.split_once("pipeline stages: ") else { return 1 };
    counts.split(' ').take(3).filter_map(|word| word.parse::<usize>().ok()).sum()
}

/// Expects a picture whose tags are balanced and whose numbers are finite, and gives its text.
pub fn assert_svg(bytes: &[u8]) -> String {
    let svg = String::from_utf8(bytes.to_vec()).unwrap();
    let count = |text| svg.matches(text).count();
    assert!(svg.starts_with("<svg xmlns=") && svg.ends_with("</svg>\n"));
    assert_eq!(count("<"), 2 * count("</") + count("/>"));
    assert!(count("NaN") + count("inf") + count("=\"-") == 0 && count("<rect") > 10);
    svg
}
