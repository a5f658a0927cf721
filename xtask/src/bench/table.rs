//! Prints a measurement as a Markdown table.

use super::BASELINES;

/// One row per name: the median of its samples, and its median ratio to each baseline. A ratio is
/// taken within a round, where both sides met the same machine.
pub fn print(title: &str, unit: &str, names: &[&str], samples: &[Vec<f64>]) {
    println!("\n{title}\n");
    print!("| {:<24} | {unit:>10} |", "");
    for (name, _) in BASELINES {
        print!(" {:>13} |", format!("vs {name}"));
    }
    let ratio_columns = format!("{:->15}|", ":").repeat(BASELINES.len());
    println!("\n|{:-<26}|{:->12}|{ratio_columns}", "", ":");
    for (name, own) in names.iter().zip(samples) {
        print!("| {name:<24} | {:>10.2} |", median(own.iter().copied()));
        for (_, baseline) in BASELINES {
            let ratios = own.iter().zip(&samples[baseline]).map(|(a, b)| a / b);
            print!(" {:>12.2}x |", median(ratios));
        }
        println!();
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
