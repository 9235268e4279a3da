//! The one way to write a file: beside its place, and then renamed into it.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::error::{Error, Result};

const SUFFIX: &str = ".partial";
const RANDOM_LETTERS: usize = 6;
/// Of a file's name, so that its stand-in's stays within the usual 255.
const MAX_NAME_BYTES: usize = 200;
/// As on Linux.
const MAX_LINKS: usize = 40;

/// Writes a file as this crate writes its checkpoints, for whatever else a run must not lose.
///
/// After a failure or a crash, `path` holds the old contents or the new. A symbolic link is
/// followed, and a file that exists keeps its permissions. A process that is killed leaves a hidden
/// `.NAME.XXXXXX.partial`, which the next save removes.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("losses.csv");
/// candle_accelerator::save_file(&path, "step,loss\n1,0.5\n")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// [`Error::Io`] if the file or its folder cannot be written.
pub fn save_file(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
    Staged::of(path.as_ref(), contents.as_ref())?.commit()
}

/// A file that is whole and on the disk, but not yet in its place. Dropping it removes it.
#[must_use]
pub(super) struct Staged {
    /// As it was given.
    path: PathBuf,
    /// With its place. `None` for a device or a pipe, which has had its bytes already.
    stand_in: Option<(NamedTempFile, PathBuf)>,
}

impl Staged {
    pub(super) fn of(path: &Path, contents: &[u8]) -> Result<Self> {
        Self::new(path, |file| {
            file.write_all(contents)
                .map_err(|cause| Error::io(path, cause))
        })
    }

    pub(super) fn new(
        path: &Path,
        fill: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Self> {
        let failed = |cause| Error::io(path, cause);
        let write = |file: &File| {
            let mut writer = BufWriter::new(file);
            fill(&mut writer)?;
            writer.flush().map_err(failed)
        };
        // A rename would take no notice of a file that is read-only.
        let old = match File::options().write(true).open(path) {
            Ok(file) => Some((file.metadata().map_err(failed)?, file)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => None,
            Err(cause) => return Err(failed(cause)),
        };
        let stand_in = match old {
            Some((facts, file)) if !facts.is_file() => write(&file).map(|()| None)?,
            _ => {
                let place = behind_links(path);
                let old = old.map(|(facts, _)| facts);
                let file = stand_in_for(&place, old.as_ref()).map_err(failed)?;
                write(file.as_file())?;
                file.as_file().sync_all().map_err(failed)?;
                Some((file, place))
            }
        };
        let path = path.into();
        Ok(Self { path, stand_in })
    }

    pub(super) fn commit(self) -> Result<()> {
        if let Some((file, place)) = self.stand_in {
            file.persist(&place)
                .map_err(|failure| Error::io(self.path, failure.error))?;
            // Makes the new name last through a power cut, where a folder can be opened at all.
            let _ = File::open(folder_of(&place)).and_then(|folder| folder.sync_all());
        }
        Ok(())
    }
}

pub(super) fn folder_of(file: &Path) -> &Path {
    let parent = file
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// Unlike `canonicalize`, this also follows a link to a file that does not exist yet.
fn behind_links(path: &Path) -> PathBuf {
    let target = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
    let chain = std::iter::successors(Some(path.into()), target);
    chain.take(MAX_LINKS + 1).last().unwrap_or_default()
}

/// It is locked for as long as its writer lives, which tells it from a leftover.
fn stand_in_for(place: &Path, old: Option<&Metadata>) -> io::Result<NamedTempFile> {
    let name = place
        .file_name()
        .ok_or(ErrorKind::InvalidFilename)?
        .to_string_lossy();
    let prefix = format!(".{}.", &name[..name.floor_char_boundary(MAX_NAME_BYTES)]);
    remove_leftovers(folder_of(place), &prefix);
    tempfile::Builder::new()
        .prefix(&prefix)
        .rand_bytes(RANDOM_LETTERS)
        .suffix(SUFFIX)
        .make_in(folder_of(place), |path| {
            let file = create_like(path, old)?;
            // Until it is locked, another save may take it for a leftover. Then a new name is tried.
            match file.lock().is_ok() && !path.exists() {
                true => Err(ErrorKind::AlreadyExists.into()),
                false => Ok(file),
            }
        })
}

/// What cannot be removed, or is on a file system without locks, does the save no harm.
fn remove_leftovers(folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let letters =
            (name.to_str()).and_then(|name| name.strip_prefix(prefix)?.strip_suffix(SUFFIX));
        if letters.is_some_and(|letters| letters.len() == RANDOM_LETTERS)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// At no time can more users read it than could read `old`. Without that, the umask decides.
#[cfg(unix)]
fn create_like(path: &Path, old: Option<&Metadata>) -> io::Result<File> {
    use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};

    let Some(old) = old else {
        return File::create_new(path);
    };
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    // Only root may give a file away, and another group must not get the old one's rights.
    let has_group = fchown(&file, Some(old.uid()), Some(old.gid()))
        .or_else(|_| fchown(&file, None, Some(old.gid())))
        .is_ok();
    let mode = old.mode() & if has_group { 0o777 } else { 0o707 };
    // This fails on a file system that has no modes.
    let _ = file.set_permissions(fs::Permissions::from_mode(mode));
    Ok(file)
}

#[cfg(not(unix))]
fn create_like(path: &Path, _: Option<&Metadata>) -> io::Result<File> {
    File::create_new(path)
}
