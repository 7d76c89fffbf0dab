//! Writing a folder so that it appears whole or not at all, whenever the power fails.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rpipe_engine::Folder;
use rpipe_recipes::SavedFile;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use tempfile::{TempDir, TempPath};

use crate::error::{Error, Result};

/// How the name of anything starts that is not yet whole.
pub(crate) const UNFINISHED: &str = ".rpipe-saving-";

/// A folder that is written beside its place. Dropping it deletes it.
pub(crate) struct Draft {
    folder: Folder,
    aside: TempDir,
    place: PathBuf,
    /// Locked, to tell the draft from one whose process was killed.
    _held: File,
}

impl Draft {
    /// Writes `files`, and lets `fill` add more. A `place` that holds files is refused.
    pub fn write(
        place: &Path,
        files: &[SavedFile],
        fill: impl FnOnce(&Folder) -> rpipe_engine::Result<()>,
    ) -> Result<Self> {
        check_unused(place)?;
        Self::beside(place, files, fill)
    }

    /// The same, whatever is in its place.
    pub fn beside(
        place: &Path,
        files: &[SavedFile],
        fill: impl FnOnce(&Folder) -> rpipe_engine::Result<()>,
    ) -> Result<Self> {
        let begin = || {
            let place = std::path::absolute(place)?;
            let parent = place.parent().unwrap_or(&place);
            make_folder(parent)?;
            let aside = tempfile::Builder::new().prefix(UNFINISHED).tempdir_in(parent)?;
            let held = File::open(aside.path())?;
            // Where there are no locks, no draft counts as abandoned.
            let _ = held.lock();
            Ok(Self { folder: Folder::new(aside.path()), aside, place, _held: held })
        };
        let draft = begin().map_err(|cause: io::Error| unsaved(place, &cause))?;
        let folder = &draft.folder;
        let written = files.iter().try_for_each(|file| folder.put(&file.name, &file.contents));
        match written.and_then(|()| fill(folder)) {
            Ok(()) => Ok(draft),
            Err(error) if folder.has_failed() => Err(Error::from(error).in_writing(&draft.place)),
            Err(error) => Err(error.into()),
        }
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
        commit().map_err(|cause| unsaved(&self.place, &cause))
    }

    /// Moves each of its files beside its place, the last first. None may be there.
    pub fn commit_files(self) -> Result<()> {
        let commit = || {
            for name in self.names().iter().rev() {
                let written = TempPath::try_from_path(self.aside.path().join(name))?;
                written.persist_noclobber(self.place.with_file_name(name))?;
            }
            self.place.parent().map_or(Ok(()), sync_folder)
        };
        commit().map_err(|cause| unsaved(&self.place, &cause))
    }

    /// As [`Draft::commit`], in place of a folder, which is deleted. One of the two is always whole.
    pub fn commit_over(self) -> Result<()> {
        let swap = || {
            sync_folder(self.aside.path())?;
            exchange(self.aside.path(), &self.place)?;
            self.place.parent().map_or(Ok(()), sync_folder)
        };
        swap().map_err(|cause| unsaved(&self.place, &cause))
    }
}

fn exchange(new: &Path, old: &Path) -> io::Result<()> {
    match renameat_with(CWD, new, CWD, old, RenameFlags::EXCHANGE) {
        // As on NFS. A kill in between leaves the old folder under a name that the user will find.
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
            let parked = old.with_added_extension("earlier");
            fs::rename(old, &parked)?;
            fs::rename(new, old).inspect_err(|_| drop(fs::rename(&parked, old)))?;
            fs::rename(parked, new)
        }
        swapped => Ok(swapped?),
    }
}

pub(crate) fn check_unused(place: &Path) -> Result<()> {
    if fs::read_dir(place).is_ok_and(|mut entries| entries.next().is_some()) {
        let problem = format!("{} already holds files", place.display());
        return Err(Error::setup(problem, "save to a new folder"));
    }
    Ok(())
}

/// `path` if nothing is there, or else the first free name with a number after it.
pub(crate) fn free_name(path: &Path) -> PathBuf {
    let numbered = |number: u64| {
        let mut name = path.as_os_str().to_owned();
        name.push(format!("-{number}"));
        PathBuf::from(name)
    };
    let mut names = [path.to_owned()].into_iter().chain((1..).map(numbered));
    names.find(|name| fs::symlink_metadata(name).is_err()).unwrap_or_default()
}

fn unsaved(place: &Path, cause: &io::Error) -> Error {
    Error::failure(cause.to_string()).caused_by(cause.raw_os_error()).in_writing(place)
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

/// As [`sweep`], for a folder in which other processes may be saving.
pub(crate) fn sweep_abandoned(folder: &Path) {
    for path in leftovers(folder) {
        // A draft is locked before it gets its first file.
        let has_files = fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_some());
        if has_files && File::open(&path).is_ok_and(|draft| draft.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(&path);
        }
    }
}

pub(crate) fn leftovers(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|it| it.file_name().to_string_lossy().starts_with(UNFINISHED))
        .map(|it| it.path())
}
