//! The `shunt` command.

use std::{env, path::Path, process::ExitCode};

use shunt::{
    agent,
    cli::{CommandLine, Resolved, configuration},
    dataplane,
    doctor::gate::Gate,
    host, logging, migration,
};

fn main() -> ExitCode {
    let command_line = CommandLine::parse(env::args_os()).unwrap_or_else(|error| error.exit());
    let flags = command_line.flags();
    if flags.asks_for_version() {
        println!("shunt {}", env!("CARGO_PKG_VERSION"));
        return ExitCode::SUCCESS;
    }
    let resolved = command_line.resolve();
    let options = (resolved.as_ref()).map_or(&flags, |resolved| &resolved.options);
    logging::start(&options.config.logging);

    match run(&command_line, resolved) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command_line: &CommandLine, resolved: anyhow::Result<Resolved>) -> anyhow::Result<()> {
    let (flags, root) = (command_line.flags(), Path::new(dataplane::PIN_ROOT));
    if let Some(command) = &flags.command {
        return command.run();
    }
    // An agent that could not start has left nothing to drain, and may be unable to now.
    let is_drained = flags.drain.when.is_some() && !dataplane::has_served(root);
    // No fault in the configuration stands in the way of leaving.
    if flags.cleanup || is_drained {
        migration::cleanup::run(root)?;
        Gate::new(flags.doctor.gate.as_deref()).forget_passage();
        return Ok(());
    }
    let resolved = resolved.map_err(|error| agent::drain_in_spite_of(error, &flags))?;
    resolved.remarks.log();
    if let Some(path) = &flags.write_config_to {
        configuration::write(&resolved.options.config, path)
    } else if flags.init_only {
        host::prepare(&resolved.options.config, root)
    } else {
        agent::run(command_line, &resolved, root)
    }
}
