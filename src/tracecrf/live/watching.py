"""The `watch` command."""

import signal
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from pathlib import Path

from tracecrf.capture.chunks import Gap
from tracecrf.capture.signals import set_by
from tracecrf.errors import TracecrfError
from tracecrf.live.delivery import Delivery
from tracecrf.live.feeds import Feed
from tracecrf.live.following import RESUMED, Follower
from tracecrf.live.options import Options
from tracecrf.live.pacing import Checkpoints, StatusLine
from tracecrf.live.reloading import Reloader, rehearse, selection_for
from tracecrf.live.reporting import Reporter
from tracecrf.live.sinks import last_incident, require_appendable
from tracecrf.live.state import choose_state
from tracecrf.live.watcher import Watcher
from tracecrf.readers.streaming import StreamReader


def watch(detector_path: Path, feed: Feed, options: Options) -> int:
    """Returns the exit status."""
    if feed.is_traced and (options.format not in (None, "strace") or options.columns):
        raise TracecrfError("tracecrf knows the form of its own traces: leave out --format and --columns")
    for path in filter(None, (options.output, options.verdicts)):
        require_appendable(path, [detector_path, *feed.inputs])
    with ExitStack() as cleanup:
        if state_file := choose_state(detector_path, feed, options):
            cleanup.callback(state_file.close)
        stop = cleanup.enter_context(set_by(signal.SIGINT, signal.SIGTERM))
        hangup = cleanup.enter_context(set_by(signal.SIGHUP))
        delivery, reloader = Delivery(feed, stop, options, state_file), Reloader(detector_path, feed)
        new_reader = partial(
            StreamReader,
            feed.name,
            architecture=options.architecture,
            format="strace" if feed.is_traced else options.format,
            columns=options.columns,
            arguments=reloader.detector.arguments,
        )
        reporter = Reporter(feed, delivery)
        watcher = Watcher(
            reloader.detector, new_reader, reporter, options.max_processes, last_incident(options.output) + 1
        )
        status = StatusLine(options.status_seconds, feed.name, watcher, reporter, delivery)
        if options.metrics is not None:
            from tracecrf.live.metrics import serving

            cleanup.enter_context(serving(options.metrics, status.figures))
        cleanup.enter_context(delivery)
        checkpoints = None
        if state_file:
            state, follower = state_file.state, Follower(Path(feed.name))
            checkpoints = Checkpoints(follower, watcher, reporter, delivery)
            reporter.is_quiet, reporter.raised_early = True, set(state.raised_early)
            chunks = follower.chunks(stop, state.bookmarks, is_strict=not state_file.is_implied)
        else:
            chunks = feed.open(stop, selection_for(reloader.detector))
        is_judged = False
        try:
            # A running target is traced first, and the kernel holds its calls while we get ready.
            first = list(islice(cleanup.enter_context(closing(chunks)), int(feed.is_running)))
            rehearse(reloader.detector)
            for chunk in chain(first, chunks):
                if hangup.is_set():
                    hangup.clear()
                    delivery.reopen()
                    reloader.request()
                if not reporter.is_quiet:
                    reloader.poll(watcher, reporter)
                if chunk is RESUMED:
                    watcher.resume()
                    continue
                watcher.take(chunk)
                if checkpoints:
                    checkpoints.tick(chunk)
                status.tick(chunk)
                delivery.tick()
            watcher.close(stop.is_set(), expect_exits=feed.is_traced)
            is_judged = True
        except (TracecrfError, OSError) as error:
            watcher.abandon(Gap(str(error)))
        except Exception as error:
            reporter.is_quiet = False
            reporter.gap(Gap(f"watch has crashed with {type(error).__name__}"))
            raise
        finally:
            if checkpoints:
                checkpoints.save(advance=is_judged)
    reporter.outcome.lost_output = delivery.has_failed
    return reporter.outcome.finish()
