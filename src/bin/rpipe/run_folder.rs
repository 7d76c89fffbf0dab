//! A run's folder. It lists the files that rpipe wrote, and no other is ever replaced or deleted.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use rpipe::{Recipe, StepReport, Trace, Trainer};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::failure::{Failure, Result, message, tell};

const MANIFEST: &str = ".rpipe-run.json";
const FORMAT: u32 = 1;
const RECIPE: &str = "recipe.toml";
const METRICS: &str = "metrics.jsonl";
const TRACE: &str = "trace.json";
const ADAPTER: &str = "adapter";
const MODEL: &str = "model";
/// How the name starts under which the library writes a result, before it is whole.
const UNFINISHED: &str = ".rpipe-saving-";
const ELSEWHERE: &str = "set output.dir to another folder";

/// What to do about an earlier run in the same folder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EarlierRun {
    Refuse,
    Replace,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    /// Relative to the folder.
    files: Vec<PathBuf>,
}

pub struct RunFolder {
    path: PathBuf,
    /// Locked while the run lasts.
    manifest: File,
    metrics: File,
    trace: File,
    /// The name of the result's folder.
    result: &'static str,
}

impl RunFolder {
    /// Refuses a folder in which the run would replace anything unasked, or anything not its own.
    /// Returns the files that it will replace.
    pub fn check(recipe: &Recipe, earlier: EarlierRun) -> Result<Vec<PathBuf>> {
        let (path, shown) = (recipe.output_dir(), recipe.output_dir().display());
        let mut present =
            files_in_the_way(path, result_name(recipe)).map_err(|cause| unusable(path, &cause))?;
        let ours = read_manifest(path)?;
        if let Some(file) = present.iter().find(|file| !ours.contains(file)) {
            let problem =
                format!("{} is in the way, and rpipe did not write it", path.join(file).display());
            return Err(Failure::setup(problem, format!("move it away, or {ELSEWHERE}")));
        }
        // An earlier run's result goes too, if it is of the other kind.
        let others = [ADAPTER, MODEL].into_iter().filter(|name| *name != result_name(recipe));
        let others = others.flat_map(|name| files_in_the_way(path, name).unwrap_or_default());
        present.extend(
            others
                .filter(|file| ours.contains(file) && !present.contains(file))
                .collect::<Vec<_>>(),
        );
        if !present.is_empty() && earlier == EarlierRun::Refuse {
            let help = format!("pass --overwrite to replace it, or {ELSEWHERE}");
            return Err(Failure::setup(format!("{shown} already holds a run"), help));
        }
        let emptied: Vec<_> = present
            .iter()
            .filter_map(|file| path.join(file).parent()?.canonicalize().ok())
            .collect();
        let is_emptied = |folder: &Path| {
            folder.canonicalize().is_ok_and(|folder| {
                emptied.contains(&folder) && path.canonicalize().is_ok_and(|run| run != folder)
            })
        };
        if let Some(source) = recipe.source_dirs().into_iter().find(|folder| is_emptied(folder)) {
            let problem = format!(
                "replacing the run in {shown} would delete {}, which the job starts from",
                source.display()
            );
            return Err(Failure::setup(problem, ELSEWHERE));
        }
        Ok(present)
    }

    /// Takes the folder, clears any earlier run out of it, and writes the recipe.
    pub fn start(recipe: &Recipe, earlier: EarlierRun) -> Result<Self> {
        let path = recipe.output_dir().to_owned();
        let open = || {
            fs::create_dir_all(&path)?;
            File::options().write(true).create(true).truncate(false).open(path.join(MANIFEST))
        };
        let mut manifest = open().map_err(|cause| unusable(&path, &cause))?;
        // Some file systems have no locks. That is no reason not to train.
        if let Err(fs::TryLockError::WouldBlock) = manifest.try_lock() {
            let problem = format!("another rpipe is running in {}", path.display());
            return Err(Failure::setup(problem, format!("wait for it to end, or {ELSEWHERE}")));
        }
        let replaced = Self::check(recipe, earlier)?;
        for name in [ADAPTER, MODEL].into_iter().filter(|name| *name != result_name(recipe)) {
            if replaced.iter().any(|file| file.starts_with(name)) {
                tell(&format!("replacing the earlier run, and its {}", path.join(name).display()));
            }
        }
        let mut write = || {
            replaced.iter().try_for_each(|file| fs::remove_file(path.join(file)))?;
            for entry in fs::read_dir(&path)?.flatten() {
                if entry.file_name().to_string_lossy().starts_with(UNFINISHED) {
                    // If what a killed save left cannot be deleted, it only takes up room.
                    let _ = fs::remove_dir_all(entry.path());
                }
            }
            for name in [ADAPTER, MODEL] {
                // Only an empty folder goes; any other is the user's, and not in the way.
                let _ = fs::remove_dir(path.join(name));
            }
            write_manifest(&mut manifest, [RECIPE, METRICS, TRACE].map(PathBuf::from).into())?;
            File::create_new(path.join(RECIPE))?.write_all(recipe.to_toml().as_bytes())?;
            Ok((File::create_new(path.join(METRICS))?, File::create_new(path.join(TRACE))?))
        };
        let (metrics, trace) = write().map_err(|cause| unusable(&path, &cause))?;
        Ok(Self { path, manifest, metrics, trace, result: result_name(recipe) })
    }

    /// Appends a step's line to the metrics. A figure that is not finite is written as null.
    pub fn log(
        &mut self,
        step: u64,
        report: &StepReport,
        seconds: f64,
        matrix_rate: Option<f64>,
    ) -> Result<()> {
        let mut line = json!({
            "step": step,
            "loss": report.loss,
            "grad_norm": report.grad_norm,
            "learning_rate": report.learning_rate,
            "tokens": report.tokens,
            "target_tokens": report.target_tokens,
            "seconds": seconds,
        });
        if let Some(rate) = matrix_rate {
            line["matrix_share"] = (report.flops / seconds / rate).into();
        }
        if let Some(scale) = report.loss_scale {
            line["loss_scale"] = scale.into();
        }
        if report.skipped {
            line["skipped"] = true.into();
        }
        let written = self.metrics.write_all(format!("{line}\n").as_bytes());
        written.map_err(|cause| self.unwritable(METRICS, &cause))
    }

    pub fn write_trace(&mut self, trace: &Trace) -> Result<()> {
        let written = self.trace.write_all(trace.to_json().as_bytes());
        written.map_err(|cause| self.unwritable(TRACE, &cause))
    }

    /// Saves what was trained, and returns its folder.
    pub fn save(&mut self, trainer: &mut Trainer) -> Result<PathBuf> {
        let folder = self.path.join(self.result);
        // It was cleared at the start, so whatever is there now is the user's.
        if fs::symlink_metadata(&folder).is_ok() {
            let mut names = (1..).map(|number| self.path.join(format!("{}-{number}", self.result)));
            let free = names.find(|name| fs::symlink_metadata(name).is_err()).unwrap_or_default();
            let problem = format!("{} appeared during the run", folder.display());
            tell(&message(
                "warning",
                &problem,
                Some(&format!("the result is in {}", free.display())),
            ));
            trainer.save(&free)?;
            return Ok(free);
        }
        trainer.save(&folder)?;
        let listed = files_in_the_way(&self.path, self.result)
            .and_then(|files| write_manifest(&mut self.manifest, files));
        listed.map_err(|cause| self.unwritable(MANIFEST, &cause))?;
        Ok(folder)
    }

    fn unwritable(&self, file: &str, cause: &io::Error) -> Failure {
        Failure::running(format!("cannot write {}: {cause}", self.path.join(file).display()))
    }
}

fn result_name(recipe: &Recipe) -> &'static str {
    if recipe.trains_adapter() { ADAPTER } else { MODEL }
}

fn unusable(path: &Path, cause: &io::Error) -> Failure {
    Failure::setup(format!("cannot use {} as the run's folder: {cause}", path.display()), ELSEWHERE)
}

/// What lies where a run writes, relative to its folder.
fn files_in_the_way(path: &Path, result: &str) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for name in [RECIPE, METRICS, TRACE, result] {
        match fs::symlink_metadata(path.join(name)) {
            Ok(found) if found.is_dir() && name == result => {
                for entry in fs::read_dir(path.join(name))? {
                    files.push(Path::new(name).join(entry?.file_name()));
                }
            }
            Ok(_) => files.push(name.into()),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(files)
}

/// The files that an earlier run wrote. A missing or damaged list vouches for none.
fn read_manifest(path: &Path) -> Result<Vec<PathBuf>> {
    let text = fs::read(path.join(MANIFEST)).unwrap_or_default();
    match serde_json::from_slice::<Manifest>(&text) {
        Ok(manifest) if manifest.format > FORMAT => Err(Failure::setup(
            format!("{} holds a run of a newer rpipe", path.display()),
            format!("upgrade rpipe, or {ELSEWHERE}"),
        )),
        Ok(manifest) => Ok(manifest.files),
        Err(_) => Ok(Vec::new()),
    }
}

fn write_manifest(file: &mut File, files: Vec<PathBuf>) -> io::Result<()> {
    let text = serde_json::to_vec(&Manifest { format: FORMAT, files })?;
    file.rewind()?;
    file.write_all(&text)?;
    file.set_len(text.len() as u64)
}
