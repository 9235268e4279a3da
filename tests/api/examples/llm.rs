//! What the examples share: the decoder and texts.

use std::fs;

use candle_accelerator::nn::{self, Fp8Checkpoint, VarMap};
use candle_core::{DType, Device, safetensors};

use super::reference_decoder;
use super::source::llm::text;
use crate::support::*;

on_each_device!(the_decoder_has_transformers_logits_and_gradients);

fn the_decoder_has_transformers_logits_and_gradients(device: &Device) -> Result<()> {
    for family in ["llama", "qwen3"] {
        let (folder, variables) = (
            test_file(&format!("reference/models/{family}")),
            VarMap::new(),
        );
        let expected = safetensors::load(folder.join("expected.safetensors"), device)?;
        let vb = Fp8Checkpoint::open(folder)?.var_builder(DType::F32, device);
        let decoder = reference_decoder(family, nn::as_variables(vb, &variables, |_| true))?;
        let (mut cache, tokens) = (
            decoder.cache(expected["input_ids"].dim(0)?)?,
            &expected["input_ids"],
        );
        let cached = candle_accelerator::no_grad(|| {
            decoder.next_logits(&tokens.narrow(1, 0, 3)?, &mut cache)?;
            decoder.next_logits(&tokens.narrow(1, 3, tokens.dim(1)? - 3)?, &mut cache)
        })?;
        assert_close(&cached, &expected["output"], 1e-4);
        let output = decoder.last_logits(tokens)?;
        assert_close(&output, &expected["output"], 1e-4);
        let gradients = (output * &expected["cotangent"])?.backward()?;
        for (name, variable) in variables.data().lock().unwrap().iter() {
            assert_close(
                gradients.get(variable).unwrap(),
                &expected[&format!("grad.{name}")],
                1e-3,
            );
        }
    }
    Ok(())
}

#[test]
fn a_text_reads_the_same_from_any_editor() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let read = |bytes: &[u8]| {
        fs::write(&file, bytes)
            .map(|()| text::read(file.path()))
            .unwrap()
    };
    for saved in ["é\n\nb", "\u{feff}é\r\n\r\nb\r\n", "é\r\rb\r"] {
        assert_eq!(read(saved.as_bytes())?, "é\n\nb");
    }
    assert_eq!(read(b"\xff\xfe\xe9\0\r\0\n\0b\0")?, "é\nb");
    assert_eq!(read(b"\xfe\xff\0\xe9\0\n\0b")?, "é\nb");
    assert_fails(read(b"caf\xe9"), &["not UTF-8"]);
    Ok(())
}
