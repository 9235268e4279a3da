//! Rust's test harness can ignore a test only as it is compiled, so that is when this decides.

use std::env;

use proc_macro::TokenStream;

/// Ignores a test unless it has all that it lists. Put it before `#[test]`.
///
/// | Need | Met |
/// |---|---|
/// | `gpu` | with the `cuda` feature |
/// | `gpusim` | under `gpusim run` |
/// | `two_gpus` | with the feature, under `gpusim run` or with `TEST_TWO_GPUS` set |
/// | `hopper` | with the feature, unless `CUDA_COMPUTE_CAP` names another capability than 90 |
#[proc_macro_attribute]
pub fn needs(list: TokenStream, test: TokenStream) -> TokenStream {
    let source = test.to_string();
    assert!(
        source.contains("#[test]"),
        "`#[needs]` goes before `#[test]`, which does not see an `ignore` that is added after it"
    );
    let is_set = |variable| env::var_os(variable).is_some();
    let list = list.to_string();
    let needs = Vec::from_iter(list.split(',').map(str::trim));
    let unmet = needs.iter().find_map(|&need| match need {
        "gpu" => None,
        "gpusim" => (!is_set("GPUSIM")).then_some("gpusim"),
        "two_gpus" => (!is_set("GPUSIM") && !is_set("TEST_TWO_GPUS"))
            .then_some("two GPUs, and TEST_TWO_GPUS to say so"),
        "hopper" => env::var("CUDA_COMPUTE_CAP")
            .is_ok_and(|capability| !capability.starts_with("90"))
            .then_some("compute capability 9.0"),
        other => panic!("{other} is not a need"),
    });
    let ignore = match unmet {
        _ if source.contains("#[ignore") => String::new(),
        Some(what) => format!("#[ignore = \"needs {what}\"]"),
        None if needs == ["gpusim"] => String::new(),
        None => r#"#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]"#.into(),
    };
    ignore
        .parse::<TokenStream>()
        .into_iter()
        .chain([test])
        .collect()
}
