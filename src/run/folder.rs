//! A run's folder. It lists the files that rpipe wrote, and no other is ever replaced or deleted.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rpipe_recipes::{SaveEvery, SavedFile};
use serde::{Deserialize, Serialize};

use super::checkpoints::Checkpoints;
use super::metrics::Metrics;
use super::{EarlierRun, Tell};
use crate::error::{Error, Result};
use crate::report::html::html;
use crate::room::{self, Need};
use crate::{Event, Job, Recipe, Trace, Trainer, save};

const MANIFEST: &str = ".rpipe-run.json";
const FORMAT: u32 = 1;
pub(super) const RECIPE: &str = "recipe.toml";
pub(super) const METRICS: &str = "metrics.jsonl";
pub(super) const EVENTS: &str = "tensorboard/events.out.tfevents.rpipe";
const REPORT: &str = "report.html";
const TRACE: &str = "trace.json";
/// What every run writes, beside its checkpoints and its result.
const RECORDS: [&str; 5] = [RECIPE, METRICS, TRACE, REPORT, EVENTS];
const ADAPTER: &str = "adapter";
const MODEL: &str = "model";
const ELSEWHERE: &str = "set output.dir to another folder";

#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    format: u32,
    /// Relative to the folder.
    files: Vec<PathBuf>,
    /// The fingerprint of the data that the result was trained on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    data: Option<String>,
}

pub(super) struct RunFolder {
    path: PathBuf,
    /// Locked while the run lasts. A new folder has none until the run starts.
    manifest: Option<File>,
    /// The name of the result's folder.
    result: &'static str,
    pub checkpoints: Checkpoints,
}

impl RunFolder {
    /// Refuses a folder that the run cannot use, and locks one that has had a run. Writes nothing.
    pub fn claim(recipe: &Recipe, earlier: EarlierRun) -> Result<Self> {
        let path = recipe.output_dir().to_owned();
        let result = if recipe.trains_adapter() { ADAPTER } else { MODEL };
        let mut folder = Self { checkpoints: Checkpoints::of(&path), path, manifest: None, result };
        if folder.path.join(MANIFEST).exists() {
            folder.lock()?;
        }
        folder.check(recipe, earlier)?;
        Ok(folder)
    }

    fn lock(&mut self) -> Result<()> {
        let open = || {
            save::make_folder(&self.path)?;
            File::options().write(true).create(true).truncate(false).open(self.path.join(MANIFEST))
        };
        let manifest = open().map_err(|cause| self.unusable(&cause))?;
        // Some file systems have no locks. That is no reason not to train.
        if let Err(fs::TryLockError::WouldBlock) = manifest.try_lock() {
            let problem = format!("another rpipe is running in {}", self.path.display());
            return Err(Error::setup(problem, format!("wait for it to end, or {ELSEWHERE}")));
        }
        self.manifest = Some(manifest);
        Ok(())
    }

    /// Refuses a folder in which the run would replace anything unasked, or anything not its own.
    fn check(&self, recipe: &Recipe, earlier: EarlierRun) -> Result<()> {
        let (shown, ours) = (self.path.display(), self.listed()?);
        let present = self.present(self.result).map_err(|cause| self.unusable(&cause))?;
        let foreign = present.iter().find(|file| !ours.contains(file)).map(|it| self.path.join(it));
        self.checkpoints.check_reachable()?;
        let steps = self.checkpoints.steps();
        let done = steps.first().copied().filter(|_| earlier == EarlierRun::Resume).unwrap_or(0);
        // A finished run writes nothing more, so the user may have added to its result.
        let is_over = earlier == EarlierRun::Resume && self.result().is_some();
        if let Some(file) =
            foreign.or_else(|| self.checkpoints.in_the_way(done)).filter(|_| !is_over)
        {
            if ours.is_empty() && !steps.is_empty() {
                return Err(Error::setup(
                    format!(
                        "{shown} has checkpoints, but no {MANIFEST} to say which files are rpipe's"
                    ),
                    "copy that hidden file too; or move just checkpoints/ to a new folder, and resume there",
                ));
            }
            let problem = format!("{} is in the way, and rpipe did not write it", file.display());
            return Err(Error::setup(problem, format!("move it away, or {ELSEWHERE}")));
        }
        let replaced = self.earlier_files()?;
        if !replaced.is_empty() && earlier == EarlierRun::Refuse {
            let help = format!(
                "pass --resume to go on with it, or --overwrite to replace it, or {ELSEWHERE}"
            );
            return Err(Error::setup(format!("{shown} already holds a run"), help));
        }
        let folders = replaced.iter().filter_map(|file| file.parent()?.canonicalize().ok());
        let emptied = Vec::from_iter(
            folders.filter(|it| self.path.canonicalize().is_ok_and(|run| run != *it)),
        );
        let is_emptied =
            |folder: &&Path| folder.canonicalize().is_ok_and(|it| emptied.contains(&it));
        if let Some(source) = recipe.source_dirs().into_iter().find(is_emptied) {
            let source = source.display();
            let problem =
                format!("a run in {shown} would delete {source}, which the job starts from");
            return Err(Error::setup(problem, ELSEWHERE));
        }
        Ok(())
    }

    /// Refuses disks that cannot hold the result and the checkpoints.
    pub fn check_room(&self, job: &Job, earlier: EarlierRun) -> Result<()> {
        let (outlook, output) = (&job.outlook, &job.recipe().0.output);
        // An old one goes only after a new one is whole, and a signal saves one at any time.
        let count = match output.save_every {
            SaveEvery::Never => 0,
            _ => (outlook.saves(2.0) + 1).min(outlook.kept_checkpoints() + 1),
        };
        let size = |file: &PathBuf| fs::symlink_metadata(file).map_or(0, |found| found.len());
        let inside = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
        let left = |folder| {
            save::leftovers(folder).flat_map(inside).map(|it| size(&it.path())).sum::<u64>()
        };
        let files = self.earlier_files()?.into_iter();
        let (saved, others): (Vec<_>, Vec<_>) =
            files.partition(|it| it.starts_with(&self.checkpoints.path));
        let replaced =
            if earlier == EarlierRun::Replace { others.iter().map(size).sum() } else { 0 };
        let needs = [
            Need {
                what: "the result".into(),
                folder: &self.path,
                bytes: outlook.blueprint.saved_bytes(),
                freed: replaced + left(&self.path),
            },
            Need {
                what: if count == 1 {
                    "a checkpoint".into()
                } else {
                    format!("{count} checkpoints")
                },
                folder: &self.checkpoints.path,
                bytes: count.saturating_mul(outlook.blueprint.checkpoint_bytes()),
                freed: saved.iter().map(size).sum::<u64>() + left(&self.checkpoints.path),
            },
        ];
        let help = "free some space there, set output.dir to a folder on another disk, lower \
                    output.keep_checkpoints, or set output.save_every = \"never\"";
        room::check(&needs, outlook.scratch(), help)
    }

    /// The result's folder, if a run has finished here.
    pub fn result(&self) -> Option<PathBuf> {
        let ours = self.listed().ok()?;
        let has =
            |name: &&str| ours.iter().any(|it| it.starts_with(name) && self.path.join(it).exists());
        [ADAPTER, MODEL].into_iter().find(has).map(|name| self.path.join(name))
    }

    pub fn recipe_file(&self) -> PathBuf {
        self.path.join(RECIPE)
    }

    /// Takes the folder for the steps after `done`, and writes the recipe.
    pub fn start(
        &mut self,
        job: &Job,
        earlier: EarlierRun,
        done: u64,
        tell: Tell,
    ) -> Result<Metrics> {
        if self.manifest.is_none() {
            self.lock()?;
            // Any run that is here now came while this one loaded.
            let found = if self.listed()?.is_empty() { earlier } else { EarlierRun::Refuse };
            self.check(job.recipe(), found)?;
        }
        self.check(job.recipe(), earlier)?;
        if let Some(other) = self.result().filter(|result| !result.ends_with(self.result)) {
            let problem = &format!("replacing the earlier run, and its {}", other.display());
            tell(Event::Warning {
                problem,
                help: "to keep a run, give the next one another output.dir",
            });
        }
        let replaced =
            if earlier == EarlierRun::Replace { self.earlier_files()? } else { Vec::new() };
        let start = || {
            self.clear(&replaced)?;
            self.checkpoints.set_aside_after(done)?;
            self.list(Vec::new(), None)?;
            self.replace(RECIPE, &recipe_file(job.recipe()).contents)?;
            File::options().append(true).create(true).open(self.path.join(TRACE))?;
            let metrics = Metrics::open(&self.path, done)?;
            self.replace(REPORT, html(job, &metrics.history, None).as_bytes())?;
            save::sync_folder(&self.path).map(|()| metrics)
        };
        start().map_err(|cause| self.unusable(&cause))
    }

    /// Deletes an earlier run's `files`, and what killed saves left.
    fn clear(&self, files: &[PathBuf]) -> io::Result<()> {
        [&self.path, &self.checkpoints.path].into_iter().for_each(|folder| save::sweep(folder));
        let result = self.path.join(self.result);
        if files.iter().any(|file| file.starts_with(&result)) {
            // At one stroke, or half of it could pass for a finished run's.
            fs::rename(&result, self.path.join(format!("{}earlier", save::UNFINISHED)))?;
            save::sweep(&self.path);
        }
        files.iter().filter(|file| !file.starts_with(&result)).try_for_each(fs::remove_file)?;
        for folder in files.iter().filter_map(|file| file.parent()).chain([&*result]) {
            // Only an empty folder goes; any other is the user's, and not in the way.
            let _ = fs::remove_dir(folder);
        }
        Ok(())
    }

    pub fn write_trace(&self, trace: &Trace) -> Result<()> {
        let written = self.replace(TRACE, trace.to_json().as_bytes());
        written.map_err(|cause| unwritable(&self.path.join(TRACE), &cause))
    }

    /// A report that cannot be written is no reason to stop.
    pub fn write_report(&self, page: &str, tell: Tell) {
        if let Err(cause) = self.replace(REPORT, page.as_bytes()) {
            let problem = &unwritable(&self.path.join(REPORT), &cause).to_string();
            tell(Event::Warning { problem, help: "free some space there, or mend the disk" });
        }
    }

    /// Saves what was trained with `more` files, and returns its folder.
    pub fn save_result(
        &self,
        trainer: &mut Trainer,
        more: &[SavedFile],
        data: String,
        tell: Tell,
    ) -> Result<PathBuf> {
        let folder = self.path.join(self.result);
        // It was cleared at the start, so whatever is there now is the user's.
        if fs::symlink_metadata(&folder).is_ok() {
            let mut names = (1..).map(|number| self.path.join(format!("{}-{number}", self.result)));
            let free = names.find(|name| fs::symlink_metadata(name).is_err()).unwrap_or_default();
            let problem = &format!("{} appeared during the run", folder.display());
            tell(Event::Warning { problem, help: &format!("the result is in {}", free.display()) });
            return trainer.draft(&free, more)?.commit().map(|()| free);
        }
        // Listed first, so that at no moment does it look like the user's.
        let draft = trainer.draft(&folder, more)?;
        let files = draft.names().iter().map(|name| Path::new(self.result).join(name)).collect();
        self.list(files, Some(data))
            .map_err(|cause| unwritable(&self.path.join(MANIFEST), &cause))?;
        draft.commit().map(|()| folder)
    }

    /// Gives one of the run's own files new contents, at one stroke.
    fn replace(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let aside = self.path.join(format!("{}{name}", save::UNFINISHED));
        let mut file = File::create(&aside)?;
        file.write_all(contents).and_then(|()| file.sync_all())?;
        fs::rename(aside, self.path.join(name))
    }

    /// What lies where a run with this `result` writes, relative to the folder.
    fn present(&self, result: &str) -> io::Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for name in RECORDS.into_iter().chain([result]) {
            match fs::symlink_metadata(self.path.join(name)) {
                Ok(found) if found.is_dir() && name == result => {
                    for entry in fs::read_dir(self.path.join(name))? {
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

    /// All that an earlier run wrote, of either kind. The oldest checkpoints come first.
    fn earlier_files(&self) -> Result<Vec<PathBuf>> {
        let present =
            [ADAPTER, MODEL].map(|result| self.present(result).unwrap_or_default()).concat();
        let listed = self.listed()?.into_iter().filter(|file| present.contains(file));
        let saved =
            self.checkpoints.steps().into_iter().rev().flat_map(|it| self.checkpoints.files(it));
        Ok(saved.chain(listed.map(|file| self.path.join(file))).collect())
    }

    /// The files that the manifest vouches for: none, if it is missing or damaged.
    fn listed(&self) -> Result<Vec<PathBuf>> {
        match read_manifest(&self.path) {
            manifest if manifest.format > FORMAT => Err(Error::setup(
                format!("{} holds a run of a newer rpipe", self.path.display()),
                format!("upgrade rpipe, or {ELSEWHERE}"),
            )),
            manifest => Ok(manifest.files),
        }
    }

    /// Lists the records and the `result`'s files. The manifest holds the lock, so it is not replaced
    /// but written over, in one call and never shorter.
    fn list(&self, result: Vec<PathBuf>, data: Option<String>) -> io::Result<()> {
        let file = self.manifest.as_ref().ok_or_else(|| io::Error::other("it is not locked"))?;
        let files = RECORDS.into_iter().map(PathBuf::from).chain(result).collect();
        let mut text = serde_json::to_vec(&Manifest { format: FORMAT, files, data })?;
        text.resize(text.len().max(file.metadata()?.len() as usize), b' ');
        file.write_all_at(&text, 0).and_then(|()| file.sync_all())
    }

    fn unusable(&self, cause: &io::Error) -> Error {
        Error::setup(
            format!("cannot use {} as the run's folder: {cause}", self.path.display()),
            ELSEWHERE,
        )
    }
}

fn read_manifest(run: &Path) -> Manifest {
    serde_json::from_slice(&fs::read(run.join(MANIFEST)).unwrap_or_default()).unwrap_or_default()
}

/// The files that a finished run wrote, and the fingerprint of its data.
pub(crate) fn result_record(run: &Path) -> (Vec<PathBuf>, Option<String>) {
    let Manifest { files, data, .. } = read_manifest(run);
    (files.iter().map(|file| run.join(file)).collect(), data)
}

pub(super) fn recipe_file(recipe: &Recipe) -> SavedFile {
    SavedFile { name: RECIPE.into(), contents: recipe.to_toml().into_bytes() }
}

pub(super) fn unwritable(path: &Path, cause: &io::Error) -> Error {
    Error::failure(format!("cannot write {}: {cause}", path.display()))
}
