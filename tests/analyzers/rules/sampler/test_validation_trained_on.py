import torch
from harness.expect import finds, passes
from harness.models import batch, fit, mlp, sgd, trainable
from harness.ranks import on_ranks, replicate
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

RULE = "sampler/validation-trained-on"


def rows(count=120):
    return TensorDataset(*batch(count))


def train_and_score(model, optimizer, train, *others):
    for _ in range(2):
        fit(model.train(), optimizer, train)
        with torch.no_grad():
            for other in others:
                for x, _ in other:
                    model.eval()(x)


def loaders(*datasets):
    return [DataLoader(dataset, 16) for dataset in datasets]


@finds(RULE, "of the validation records")
def test_the_split_is_drawn_twice():
    dataset = rows()
    train, _ = random_split(dataset, [80, 40])
    _, valid = random_split(dataset, [80, 40])  # here
    train_and_score(*trainable(), *loaders(train, valid))


@finds(RULE, "about 100%")
def test_records_are_repeated_before_the_cut():
    both = data.ConcatDataset([dataset := rows(48), dataset])
    valid = Subset(both, torch.arange(80, 96, device="cpu"))  # here
    train_and_score(*trainable(), *loaders(Subset(both, range(80)), valid))


@finds(RULE, "the ranks split the data differently")
@on_ranks()
def test_each_rank_draws_its_own_split(rank):
    dataset, model = rows(), replicate(mlp())
    train, valid = random_split(dataset, [96, 24])  # here
    shard = DataLoader(train, 8, sampler=data.DistributedSampler(train, shuffle=False))
    train_and_score(model, sgd(model), shard, *loaders(valid))


@passes(RULE)
def test_scores_on_part_of_the_training_set_and_on_everything():
    train, valid = random_split(dataset := rows(), [96, 24])
    train_and_score(*trainable(), *loaders(train, valid, Subset(train, range(32)), dataset))


@passes(RULE)
def test_folds():
    dataset = rows(96)
    for fold in range(3):
        train, valid = ([n for n in range(96) if (n % 3 == fold) is held] for held in (False, True))
        samplers = map(data.SubsetRandomSampler, (train, valid))
        train_and_score(*trainable(), *(DataLoader(dataset, 16, sampler=s) for s in samplers))


@passes(RULE)
def test_active_learning_labels_what_it_has_scored():
    dataset, labelled, (model, optimizer) = rows(), list(range(32)), trainable()
    train = DataLoader(dataset, 16, sampler=labelled)
    for _ in range(3):
        pool = range(len(labelled), 120)
        train_and_score(model, optimizer, train, DataLoader(dataset, 16, sampler=pool))
        labelled += pool[:24]
