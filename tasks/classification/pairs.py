"""What a labelled example is trained on: soft targets, or preferences between classes."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

from data.labelled import Record
from data.labels import Labels
from data.preferences import Preference
from tasks import preferences
from tasks.batches import Pair
from tasks.classification.data import ClassData
from tasks.losses import LOSSES

MAX_WRONG_LABELS = 8  # for each example, so that the pair count does not grow with the classes
MIN_TARGET_WEIGHT = 1e-6
FOLD_COUNT = 3


def training_pairs(data: ClassData) -> tuple[list[tuple[str, ...]], list[list[Pair]]]:
    """Return the texts of each training example in `data`, and its pairs of class indices."""
    options = data.options
    labels = data.labels
    loss = LOSSES[options.loss]
    texts = data.get_training_texts()
    if not options.epochs:
        return [], []
    if not (loss.is_pairwise or data.preferences):
        targets = [
            create_soft_targets(label, labels, options.smoothing) for label in range(len(labels))
        ]
        return texts, [targets[labels.index(record.label)] for record in data.training]

    if data.preferences:
        groups = [[convert_to_pair(row, labels) for row in group] for group in data.preferences]
        origin = f"read from {options.preferences}."
    else:
        tie_indices = find_tied_records(data)
        groups, origin = create_label_pairs(data.training, data, loss.has_nll_term, tie_indices)
    preferences.reject_unused_tie_options(groups, options.reject_unused_options)
    if loss.is_pairwise:
        groups = preferences.drop_unsupported_ties(groups, loss, options, data.read_log)
    texts = [example_texts for example_texts, group in zip(texts, groups, strict=True) if group]
    groups = [group for group in groups if group]
    groups = preferences.apply_label_noise(groups, options, options.seed)
    data.read_log.add(preferences.describe_pairs(groups, origin, loss))
    if "mismatched" in loss.reads:
        groups = add_mismatched_answers(groups, data)
    groups = [preferences.normalize_pair_weights(group, options.tie_weight) for group in groups]
    return texts, groups


def is_ordinal_scale(labels: Labels) -> bool:
    """Return whether some wrong labels are closer to the true label than others."""
    return labels.ordered and len(labels) > 2


def create_soft_targets(true_label: int, labels: Labels, smoothing: float) -> list[Pair]:
    """Return the target distribution of cross-entropy, as gold answers with weights.

    Args:
        true_label: The index of the example's class.
        labels: All classes. Unordered ones get no smoothing.
        smoothing: A class's weight is proportional to exp(-distance / smoothing). 0 is one-hot.
    """
    if not (smoothing and labels.ordered):
        return [Pair(gold=true_label)]
    weights = [math.exp(-abs(label - true_label) / smoothing) for label in range(len(labels))]
    return [
        Pair(gold=label, weight=weight / sum(weights))
        for label, weight in enumerate(weights)
        if weight > MIN_TARGET_WEIGHT
    ]


def create_example_pairs(
    true_label: int, labels: Labels, use_triples: bool, is_tie: bool, generator: np.random.Generator
) -> list[Pair]:
    """Return the pairs of one example, as class indices.

    Args:
        true_label: The index of the example's class.
        labels: All classes.
        use_triples: On an ordinal scale, the true class is only the gold answer, as in TPO, and
            its neighbours are chosen over the other classes.
        is_tie: Without an ordinal scale, whether all pairs of the example are ties.
        generator: Samples the wrong labels, if there are more than MAX_WRONG_LABELS.
    """
    wrong_labels = [label for label in range(len(labels)) if label != true_label]
    if len(wrong_labels) > MAX_WRONG_LABELS:
        sampled_labels = generator.choice(wrong_labels, MAX_WRONG_LABELS, replace=False)
        wrong_labels = sorted(sampled_labels.tolist())
    pairs = [Pair(gold=true_label, chosen=true_label, rejected=label) for label in wrong_labels]
    if not is_ordinal_scale(labels):
        return [pair._replace(tie=is_tie) for pair in pairs]

    neighbours = [label for label in (true_label - 1, true_label + 1) if 0 <= label < len(labels)]
    distant_labels = [label for label in wrong_labels if label not in neighbours]
    if use_triples and distant_labels:
        pairs = [
            Pair(gold=true_label, chosen=chosen, rejected=rejected)
            for chosen in neighbours
            for rejected in distant_labels
        ]
    ties = [
        Pair(gold=true_label, chosen=lower, rejected=higher, tie=True)
        for lower, higher in combinations(wrong_labels, 2)
        if true_label - lower == higher - true_label
    ]
    return pairs + ties


def create_label_pairs(
    records: Sequence[Record], data: ClassData, use_triples: bool, tie_indices: set[int]
) -> tuple[list[list[Pair]], str]:
    """Return the pairs of each record, and a description of their construction for the log.

    Args:
        records: Labelled records.
        data: Supplies the classes and the seed.
        use_triples: See `create_example_pairs`.
        tie_indices: The indices in `records` of the examples that are ties.
    """
    labels = data.labels
    generator = np.random.default_rng(data.options.seed)
    groups = []
    for index, record in enumerate(records):
        true_label = labels.index(record.label)
        is_tie = index in tie_indices
        groups.append(create_example_pairs(true_label, labels, use_triples, is_tie, generator))

    pair_rule = "the true label over each wrong one"
    tie_rule = "none"
    if is_ordinal_scale(labels):
        tie_rule = "labels equally far from the true one"
        if use_triples:
            pair_rule = "a neighbour over a distant label, with the true label as gold"
    else:
        if any(record.doubtful for record in records):
            tie_rule = "examples marked as ties in the file"
        elif tie_indices:
            tie_rule = "in each class, the labels that are least probable under a TF-IDF classifier"
        if use_triples:
            pair_rule += "; no answer is second best, so gold is the chosen one"
    return groups, f"{pair_rule}. Ties: {tie_rule}."


def find_tied_records(data: ClassData) -> set[int]:
    """Return the indices in `data.training` of the examples that are ties.

    Ties are estimated only for a loss that supports them. Other losses train on those labels.
    """
    options = data.options
    records = data.training
    tied_prompts = data.pair_construction.tied_prompts
    if is_ordinal_scale(data.labels) or any(record.doubtful for record in records):
        options.reject_unused_options("tie_share", "where the labels or the file say what is a tie")
    elif tied_prompts is not None:
        prompts = (data.template.fill(record.texts) for record in records)
        return {index for index, prompt in enumerate(prompts) if prompt in tied_prompts}
    elif not LOSSES[options.loss].ties or options.ties_as_clear:
        return set()
    return find_ambiguous_records(records, data.labels, options.tie_share, options.seed)


def find_ambiguous_records(
    records: Sequence[Record], labels: Labels, share: float, seed: int
) -> set[int]:
    """Return the indices of the records that the file marks as ties, or else estimate them.

    Args:
        records: Labelled records.
        labels: All classes. Nothing is estimated on an ordinal scale.
        share: The fraction of each class to return, from the least probable label upwards.
            The estimate has at least one record.
        seed: For the cross-validation folds.
    """
    marked_indices = {index for index, record in enumerate(records) if record.doubtful}
    if marked_indices or is_ordinal_scale(labels):
        return marked_indices
    true_labels = np.array([labels.index(record.label) for record in records])
    probabilities = compute_out_of_fold_probabilities(records, true_labels, seed)
    ranking = np.argsort(probabilities, kind="stable")
    # All examples of a rare class get low probabilities, so each class is ranked separately.
    class_rankings = [
        ranking[true_labels[ranking] == label].tolist() for label in range(len(labels))
    ]
    ambiguous_indices: set[int] = set()
    for class_ranking in class_rankings:
        ambiguous_indices.update(class_ranking[: round(share * len(class_ranking))])
    if not ambiguous_indices:
        largest_class_ranking = max(class_rankings, key=len)
        ambiguous_indices.add(largest_class_ranking[0])
    return ambiguous_indices


def compute_out_of_fold_probabilities(
    records: Sequence[Record], true_labels: np.ndarray, seed: int
) -> np.ndarray:
    """Return each label's probability (records,) under a logistic regression on the other folds.

    Args:
        records: Their texts give the TF-IDF features.
        true_labels: The class index (records,) of each record.
        seed: For the folds.
    """
    vectorizer = HashingVectorizer(
        analyzer=_extract_word_features, n_features=2**16, alternate_sign=False, norm=None
    )
    counts = vectorizer.transform([record.texts for record in records])
    features = TfidfTransformer().fit_transform(counts)
    probabilities = np.zeros((len(records), true_labels.max() + 1))  # (records, classes)
    if len(records) > 1:
        folds = KFold(min(FOLD_COUNT, len(records)), shuffle=True, random_state=seed)
        for training_indices, held_out_indices in folds.split(true_labels):
            if len(set(true_labels[training_indices])) < 2:
                continue
            classifier = LogisticRegression(max_iter=1000, tol=1e-3)
            classifier.fit(features[training_indices], true_labels[training_indices])
            fold_probabilities = classifier.predict_proba(features[held_out_indices])
            probabilities[np.ix_(held_out_indices, classifier.classes_)] = fold_probabilities
    return probabilities[np.arange(len(records)), true_labels]


def _extract_word_features(texts: tuple[str, ...]) -> list[str]:
    """Return `=word` for each word in all of one or two `texts`, and `~word` for the others."""
    first_words = set(texts[0].casefold().split())
    last_words = set(texts[-1].casefold().split())
    shared_features = [f"={word}" for word in first_words & last_words]
    unshared_features = [f"~{word}" for word in first_words ^ last_words]
    return shared_features + unshared_features


def convert_to_pair(row: Preference, labels: Labels) -> Pair:
    """Return `row` as indices in `labels`. An empty gold or rejected answer is the chosen one."""
    return Pair(
        gold=labels.index(row.gold.strip() or row.chosen),
        chosen=labels.index(row.chosen),
        rejected=labels.index(row.rejected.strip() or row.chosen),
        tie=row.tie,
    )


def add_mismatched_answers(groups: list[list[Pair]], data: ClassData) -> list[list[Pair]]:
    """Give each example the chosen answer of another one, for KTO's estimate of the KL.

    The other example is random, because in a file sorted by label the next has the same answer.
    """
    order = list(range(len(groups)))
    if data.pair_construction.shuffles_mismatched:
        np.random.default_rng(data.options.seed).shuffle(order)
    other_indices = dict(zip(order, order[1:] + order[:1], strict=True))
    return [
        [pair._replace(mismatched=groups[other_indices[index]][0].chosen) for pair in group]
        for index, group in enumerate(groups)
    ]


def convert_to_preferences(
    texts: Sequence[tuple[str, ...]], groups: Sequence[Sequence[Pair]], data: ClassData
) -> list[list[Preference]]:
    """Return each example's pairs as text, for `preferences.jsonl`."""
    names = data.labels.names
    return [
        [
            Preference(
                prompt=data.template.fill(example_texts),
                chosen=names[pair.chosen],
                rejected=names[pair.rejected],
                gold=names[pair.gold],
                tie=pair.tie,
                texts=example_texts,
            )
            for pair in group
        ]
        for example_texts, group in zip(texts, groups, strict=True)
    ]
