//! Loss curves.

use anyhow::Result;
use plotters::prelude::*;

/// A name, and the loss after some steps.
pub type Curve<'a> = (&'a str, Vec<(usize, f32)>);

/// An SVG picture of up to two curves. The loss is in nats for each `unit`.
pub fn loss_curves(unit: &str, curves: &[Curve]) -> Result<String> {
    let finite = |(_, points): &Curve| {
        Vec::from_iter(points.iter().copied().filter(|(_, loss)| loss.is_finite()))
    };
    let points = || curves.iter().flat_map(finite);
    let last = points().map(|(step, _)| step).fold(1, usize::max);
    let top = 1.05 * points().map(|(_, loss)| loss).fold(1.0, f32::max);

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (720, 420)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .margin(20)
            .set_left_and_bottom_label_area_size(50)
            .build_cartesian_2d(0..last, 0.0..top)?;
        chart
            .configure_mesh()
            .max_light_lines(1)
            .x_desc("step")
            .y_desc(format!("loss (nats per {unit})"))
            .draw()?;
        for (curve, colour) in curves
            .iter()
            .zip([BLUE, RED])
            .filter(|(curve, _)| !curve.1.is_empty())
        {
            chart
                .draw_series(LineSeries::new(finite(curve), colour))?
                .label(curve.0)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::LowerLeft)
            .background_style(WHITE)
            .draw()?;
        area.present()?;
    }
    Ok(svg)
}
