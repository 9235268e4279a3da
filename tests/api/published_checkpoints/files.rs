//! What a save does with links, permissions and interruptions.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use candle_accelerator::nn::{self, AdamW, Fp8Checkpoint, TrainingState, VarMap};
use candle_accelerator::{fp8, save_file};
use candle_core::{DType, Device, Tensor};
use tempfile::TempDir;

use crate::support::*;

fn names_in(folder: impl AsRef<Path>) -> Result<Vec<String>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

#[test]
fn every_save_follows_links_and_keeps_the_mode() -> Result<()> {
    let (folder, store, vars) = (TempDir::new()?, TempDir::new()?, VarMap::new());
    let names = [
        "config.json",
        "model.safetensors",
        "notes",
        "run",
        "tensors",
    ];
    for (name, mode) in names.into_iter().zip([0o600, 0o640].into_iter().cycle()) {
        File::create(store.path().join(name))?.set_permissions(Permissions::from_mode(mode))?;
        symlink(store.path().join(name), folder.path().join(name))?;
    }
    let layer = nn::linear(2, 2, nn::var_builder(&vars, DType::F32, &Device::Cpu))?;
    let tensors = [("weight", layer.weight().clone())];
    Fp8Checkpoint::save(&folder, "{}", tensors.clone())?;
    save_file(folder.path().join("notes"), "new")?;
    TrainingState::of(&vars, &AdamW::new_lr(vars.all_vars(), 0.1)?)?
        .save(folder.path().join("run"))?;
    fp8::save(folder.path().join("tensors"), tensors)?;

    for (name, mode) in names.into_iter().zip([0o600, 0o640].into_iter().cycle()) {
        let target = fs::metadata(store.path().join(name))?;
        assert!(
            folder.path().join(name).is_symlink() && target.len() > 0,
            "{name}"
        );
        assert_eq!(target.mode() & 0o777, mode, "{name}");
    }
    assert_eq!(names_in(&store)?, names);
    Ok(())
}

#[test]
fn odd_places_behave_as_for_a_plain_write() -> Result<()> {
    let folder = TempDir::new()?;
    let at = |name: &str| folder.path().join(name);
    for (target, link) in [
        ("second", "first"),
        ("absent", "second"),
        ("circle", "circle"),
    ] {
        symlink(target, at(link))?;
    }
    save_file(at("first"), "made")?;
    assert_eq!(fs::read_to_string(at("absent"))?, "made");
    assert_fails(save_file(at("circle"), ""), &["circle", "symbolic links"]);
    assert_fails(save_file(&folder, ""), &["directory"]);
    save_file(at(&"é".repeat(127)), "")?;

    // Root may write it all the same.
    fs::set_permissions(at("absent"), Permissions::from_mode(0o444))?;
    assert_eq!(
        save_file(at("absent"), "").is_ok(),
        fs::write(at("absent"), "").is_ok()
    );

    assert!(Command::new("mkfifo").arg(at("pipe")).status()?.success());
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| fs::read_to_string(at("pipe")));
        save_file(at("pipe"), "through")?;
        assert_eq!(reader.join().unwrap()?, "through");
        Ok(())
    })
}

#[test]
fn killed_saves_leave_one_file_which_the_next_removes() -> Result<()> {
    const PATH: &str = "TEST_SAVE_TO";
    if let Some(path) = std::env::var_os(PATH) {
        let piece = Tensor::zeros((), DType::U8, &Device::Cpu)?.broadcast_as(1 << 20)?;
        return Ok(fp8::save(
            path,
            (0..2000).map(|number| (number.to_string(), piece.clone())),
        )?);
    }
    let folder = TempDir::new()?;
    let path = folder.path().join("run");
    save_file(&path, "old")?;
    for _ in 0..3 {
        let before = names_in(&folder)?;
        let mut child = Command::new(std::env::current_exe()?)
            .args([std::thread::current().name().unwrap(), "--exact"])
            .env(PATH, &path)
            .stdout(Stdio::null())
            .spawn()?;
        while names_in(&folder)?.iter().all(|name| before.contains(name))
            && child.try_wait()?.is_none()
        {
            std::thread::yield_now();
        }
        assert!(child.try_wait()?.is_none(), "the save ended by itself");
        // SAFETY: the process is our child, and has not been reaped.
        unsafe { libc::kill(child.id() as i32, libc::SIGTERM) };
        assert_eq!(child.wait()?.signal(), Some(libc::SIGTERM));
        let names = names_in(&folder)?;
        assert!(
            names.len() == 2 && names[0].starts_with(".run."),
            "{names:?}"
        );
        assert_eq!(fs::read_to_string(&path)?, "old");
    }
    save_file(&path, "new")?;
    assert_eq!(names_in(&folder)?, ["run"]);
    Ok(())
}

#[test]
fn saves_at_once_never_mix_or_fail() -> Result<()> {
    let folder = TempDir::new()?;
    let path = &folder.path().join("run");
    std::thread::scope(|scope| {
        for byte in 0..4u8 {
            scope.spawn(move || {
                for _ in 0..25 {
                    save_file(path, [byte; 50_000]).unwrap();
                    let bytes = fs::read(path).unwrap();
                    assert_eq!(bytes, [bytes[0]; 50_000]);
                }
            });
        }
    });
    assert_eq!(names_in(&folder)?, ["run"]);
    Ok(())
}

#[test]
fn a_model_whose_configuration_cannot_be_written_keeps_its_old_weights() -> Result<()> {
    let folder = TempDir::new()?;
    fs::write(folder.path().join("model.safetensors"), "old")?;
    fs::create_dir(folder.path().join("config.json"))?;
    let tensors = [("weight", Tensor::new(1f32, &Device::Cpu)?)];
    assert_fails(
        Fp8Checkpoint::save(&folder, "{}", tensors),
        &["config.json"],
    );
    assert_eq!(
        fs::read_to_string(folder.path().join("model.safetensors"))?,
        "old"
    );
    assert_eq!(names_in(&folder)?.len(), 2);
    Ok(())
}
