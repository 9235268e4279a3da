//! Progress bars, which show only on a terminal.

use indicatif::{ProgressBar, ProgressStyle};

/// A bar that disappears when it is dropped.
pub fn bar(steps: usize, activity: String) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:28} {wide_bar} {pos}/{len} {eta}");
    let style = style.expect("the template is valid");
    ProgressBar::new(steps as u64)
        .with_style(style)
        .with_message(activity)
}
