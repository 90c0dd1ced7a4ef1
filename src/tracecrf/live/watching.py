"""The `watch` command."""

import signal
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from threading import Event

from tracecrf.capture.chunks import Gap, set_by
from tracecrf.errors import TracecrfError
from tracecrf.live.feeds import Feed
from tracecrf.live.options import WatchOptions
from tracecrf.live.reloading import Reloader, load
from tracecrf.live.reporting import Reporter
from tracecrf.live.resuming import Checkpoints, choose_state
from tracecrf.live.sinks import require_appendable
from tracecrf.live.watcher import Watcher


def watch(detector_path: Path, feed: Feed, options: WatchOptions) -> int:
    """Returns the exit status."""
    with ExitStack() as cleanup:
        cleanup.callback(feed.chunks.close)
        if feed.targets and (options.format not in (None, "strace") or options.columns):
            raise TracecrfError("tracecrf knows the form of its own traces: leave out --format and --columns")
        for path in filter(None, (options.output, options.verdicts)):
            require_appendable(path, [detector_path, *feed.inputs])
        if state_file := choose_state(detector_path, feed, options):
            cleanup.callback(state_file.close)
        cleanup.enter_context(set_by(feed.stop, signal.SIGINT, signal.SIGTERM))
        reloader = Reloader(detector_path, feed, cleanup.enter_context(set_by(Event(), signal.SIGHUP)))

        # A running target is traced before its detector is loaded, and the kernel holds its calls meanwhile.
        is_running = bool(feed.targets and not feed.targets.command)
        detector = None if is_running else load(detector_path, feed)
        reporter = cleanup.enter_context(closing(Reporter(feed, options)))
        if options.metrics is not None:
            from tracecrf.live.metrics import serving

            cleanup.enter_context(serving(options.metrics, reporter.figures))
        cleanup.callback(feed.chunks.close)  # Tracing ends before the wait for receivers.
        chunks = chain(list(islice(feed.chunks, int(is_running))), feed.chunks)
        watcher = Watcher(detector or load(detector_path, feed), feed, reporter, options)
        checkpoints = (
            state_file and feed.follower and Checkpoints(state_file, feed.follower, watcher, reporter)
        )

        is_judged = False
        try:
            for chunk in chunks:
                if not reporter.is_quiet:
                    reloader.poll(watcher, reporter)
                watcher.take(chunk)
                if checkpoints:
                    checkpoints.tick(chunk)
                else:
                    reporter.flush()
                reporter.tick()
            watcher.close()
            is_judged = True
        except (TracecrfError, OSError) as error:
            watcher.abandon(Gap(str(error)))
        except Exception as error:
            reporter.is_quiet = False
            reporter.gap(Gap(f"watch has crashed with {type(error).__name__}"))
            raise
        finally:
            if checkpoints:
                checkpoints.commit(advance=is_judged)
    return reporter.outcome.finish()
