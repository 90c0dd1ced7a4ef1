"""`init_from`: a tagger starts from the weights of a saved one."""

import torch

from tracecrf.detection.detector import Detector
from tracecrf.errors import TracecrfError
from tracecrf.models.tagger.contexts import NeuralContext
from tracecrf.models.tagger.model import Tagger


@torch.no_grad()
def warm_start(tagger: Tagger, path: str) -> None:
    """Takes the embeddings of the calls that both name, and each other part that is built alike in both."""
    source = Detector.load(path).model
    if not isinstance(source, Tagger):
        raise TracecrfError(
            f"init_from needs a detector of model=crf or model=ensemble, and {path} is not one"
        )
    known = {name: token for token, name in enumerate(source.vocabulary.names)}
    pairs = [(token, known[name]) for token, name in enumerate(tagger.vocabulary.names) if name in known]
    if not pairs:
        raise TracecrfError(
            f"{path} knows none of these calls: where data has bare numbers, set its data.architecture"
        )
    ours, theirs = tagger.network, source.network
    to, of = torch.tensor([*pairs, (tagger.vocabulary.padding, source.vocabulary.padding)]).T
    size = min(ours.embedding.embedding_dim, theirs.embedding.embedding_dim)
    ours.embedding.weight[to, :size] = theirs.embedding.weight[of, :size].to(ours.embedding.weight)

    # A part can only use what it learned if the part before it is taken too.
    parts = ["encoder", "emissions.linear", *["context"] * isinstance(theirs.context, NeuralContext)]
    for name in parts if ours.context else parts[:2]:
        own, saved = (network.get_submodule(name) for network in (ours, theirs))
        shapes = [{key: tensor.shape for key, tensor in part.state_dict().items()} for part in (own, saved)]
        if shapes[0] != shapes[1]:
            break
        own.load_state_dict(saved.state_dict())
