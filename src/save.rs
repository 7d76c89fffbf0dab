//! Writing a folder so that it appears whole or not at all, whenever the power fails.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rpipe_engine::Folder;
use rpipe_recipes::SavedFile;
use tempfile::TempDir;

use crate::error::{Error, Result};

/// How the name of anything starts that is not yet whole.
pub(crate) const UNFINISHED: &str = ".rpipe-saving-";

/// A folder that is written beside its place. Dropping it deletes it.
pub(crate) struct Draft {
    folder: Folder,
    aside: TempDir,
    place: PathBuf,
}

impl Draft {
    /// Writes `files`, and lets `fill` add more. A `place` that holds files is refused.
    pub fn write(
        place: &Path,
        files: &[SavedFile],
        fill: impl FnOnce(&Folder) -> rpipe_engine::Result<()>,
    ) -> Result<Self> {
        if fs::read_dir(place).is_ok_and(|mut entries| entries.next().is_some()) {
            let problem = format!("{} already holds files", place.display());
            return Err(Error::setup(problem, "save to a new folder"));
        }
        let begin = || {
            let place = std::path::absolute(place)?;
            let parent = place.parent().unwrap_or(&place);
            make_folder(parent)?;
            Ok((tempfile::Builder::new().prefix(UNFINISHED).tempdir_in(parent)?, place))
        };
        let (aside, place) = begin().map_err(|cause: io::Error| unsaved(place, cause))?;
        let folder = Folder::new(aside.path());
        let written = files.iter().try_for_each(|file| folder.put(&file.name, &file.contents));
        written.and_then(|()| fill(&folder)).map_err(|error| match error {
            rpipe_engine::Error::Fault(problem) => unsaved(&place, problem),
            refusal => refusal.into(),
        })?;
        Ok(Self { folder, aside, place })
    }

    /// Its files.
    pub fn names(&self) -> Vec<String> {
        self.folder.names()
    }

    /// Renames it into its place. When this returns, it is on the disk.
    pub fn commit(mut self) -> Result<()> {
        let mut commit = || {
            sync_folder(self.aside.path())?;
            fs::rename(self.aside.path(), &self.place)?;
            self.aside.disable_cleanup(true);
            self.place.parent().map_or(Ok(()), sync_folder)
        };
        commit().map_err(|cause| unsaved(&self.place, cause))
    }
}

fn unsaved(place: &Path, cause: impl Display) -> Error {
    Error::failure(format!("cannot save {}: {cause}", place.display()))
}

/// Makes an absolute `path` and any missing parents, so that they outlast a power failure.
pub(crate) fn make_folder(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    fs::create_dir_all(path)?;
    path.ancestors().skip(1).take(missing).try_for_each(sync_folder)
}

pub(crate) fn sync_folder(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some network file systems sync no folders.
        Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => Ok(()),
        synced => synced,
    }
}

/// Deletes what killed saves left in `folder`. Whatever cannot be deleted only takes up room.
pub(crate) fn sweep(folder: &Path) {
    for path in leftovers(folder) {
        let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
    }
}

pub(crate) fn leftovers(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|it| it.file_name().to_string_lossy().starts_with(UNFINISHED))
        .map(|it| it.path())
}
